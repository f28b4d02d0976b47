"""Follows each row from its file to the tokenized dataset."""

import functools
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from llamafactory_ext.data import converting, packs, tokenized_path
from llamafactory_ext.data.pretraining import Packer, Pretraining
from llamafactory_ext.data.tokenizing import Tokenizing
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import media_columns
from trainfeed.rows.data_files import DataSource, name_of_slice, named_if_unreadable
from trainfeed.rows.ledger import stop_if_too_many_are_bad
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.preprocessing.streamed import last_map
from trainfeed.rows.preprocessing.traced_map import TracedMap
from trainfeed.rows.row_ids import ROW, SampleRowIds, column, has_ids, is_stream
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original
from trainfeed.trainer.evaluation import evaluation_sets

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from llamafactory.data.data_utils import DatasetModule
    from llamafactory.data.parser import DatasetAttr
    from llamafactory.data.processor import PretrainDatasetProcessor
    from llamafactory.hparams import TrainingArguments

    Rows: TypeAlias = Dataset | IterableDataset


def _keep_ids(original: Original, /, *args: object, **kwargs: object) -> Callable[[Row], Row]:
    return functools.partial(_convert, original(*args, **kwargs))


def _convert(converter: Callable[[Row], Row], row: Row) -> Row:
    converted = converter(row)
    return {**converted, ROW: row[ROW]} if ROW in row else converted


def _at_least_one_shard(original: Original, dataset: "Dataset", /, num_shards: int = 1) -> "IterableDataset":
    """Use at least one shard. LLaMA-Factory makes one for each loader worker, so with none the stream is empty."""
    return original(dataset, num_shards=max(num_shards, 1))


class LlamaFactoryDatasetHooks:
    """Patches LLaMA-Factory's data loading, to give each row an id and record the rows that are dropped or cut."""

    def __init__(self, session: ReadingSession, framework: Framework) -> None:
        self._framework, self.provenance = framework, framework.provenance
        self.has_ledger = framework.options["stage"] != "ppo"  # and with it, a limit on bad rows
        self.converted: Dataset | None = None  # the training rows before tokenizing. A `tokenized_path` has none
        self._session = session
        self._video_columns: list[str] = []  # of the dataset that is being loaded
        self._loader = packages.module("llamafactory.data.loader")

    def load_single(self, original: Original, /, attr: "DatasetAttr", *args: object, **kwargs: object) -> "Rows":
        """Load one dataset, and name it in errors. Stock's errors for a bad extension or an empty file do not."""
        self._video_columns = [attr.videos] if attr.videos else []
        folder = str(self._framework.options["dataset_dir"]) if attr.load_from == "file" else ""
        with (
            named_if_unreadable(os.path.join(folder, attr.dataset_name)),
            patching.wrapped(packages.module("datasets").Dataset, "to_iterable_dataset", _at_least_one_shard),
        ):
            return original(attr, *args, **kwargs)

    def load(self, original: Original, /, path: str, **kwargs: Any) -> "Rows":
        """Load a dataset's files, with a column of row ids, and with text in place of video bytes."""
        files = kwargs.get("data_files") or []
        name = path
        if files:
            name = files[0] if len(files) == 1 else os.path.dirname(files[0])
        with named_if_unreadable(name):
            dataset = original(path, **kwargs)
        slice_name = name_of_slice(name, str(kwargs.get("split")))
        # Here, since a local file is about to become a stream if the run streams.
        dataset = media_columns.without_bytes(self._session, dataset, self._video_columns, slice_name or name)
        if is_stream(dataset) and dataset.features:  # guessing them could refuse rows that stock takes
            return self.provenance.add_stream_ids(dataset, name)
        if not hasattr(dataset, "__len__"):
            return dataset
        source = DataSource(name, len(dataset), files if len(files) > 1 else [], path, slice_name)
        return self.provenance.add_ids(dataset, source)

    def align(self, original: Original, /, dataset: "Rows", attr: "DatasetAttr", *args: Any, **kwargs: Any) -> "Rows":
        """Convert a dataset to LLaMA-Factory's own format. Keep its row ids, and record why a row is unusable."""
        with_remarks = None
        if self._framework.options["stage"] != "pt":  # it reads neither turns nor media
            unread = converting.unread_columns(dataset, attr)
            self._framework.unread_columns += unread
            with_remarks = functools.partial(converting.with_remarks, unread)
        dataset = media_columns.without_bytes(self._session, dataset, self._video_columns, attr.dataset_name)
        converters = packages.module("llamafactory.data.converter")
        with patching.wrapped(converters, "get_dataset_converter", is_stream(dataset) and _keep_ids, with_remarks):
            aligned = original(dataset, attr, *args, **kwargs)
        if is_stream(dataset):
            return aligned
        if has_ids(dataset):
            return aligned.add_column(ROW, column(dataset, ROW).to_numpy())
        if hasattr(aligned, "__len__"):  # from a hub or a cloud file
            return self.provenance.add_ids(aligned, DataSource(attr.dataset_name, len(aligned)))
        return aligned

    def tokenize(self, original: Original, dataset: "Rows", /, *given: Any, **kwargs: Any) -> "Rows":
        """Tokenize through our row map, which records each row that is dropped or cut."""
        if dataset is None:
            return None
        data_args, training_args, *args = given
        is_training = not kwargs.get("is_eval", False)
        self.provenance.assign(dataset, is_training)
        if is_training:
            self.converted = dataset
        generates = training_args.predict_with_generate and not is_training
        stock = self._loader._get_dataset_processor(data_args, *args, do_generate=generates)
        session, event_queue, is_pretraining = self._session, self.provenance.event_queue, args[0] == "pt"
        row_map = (
            Pretraining(session, event_queue, stock) if is_pretraining else Tokenizing(session, event_queue, stock)
        )
        seen: list[Row] = []
        traced_processor = SimpleNamespace(preprocess_dataset=row_map, print_data_example=seen.append)

        def mapped(ignore_cache: bool) -> "Rows":
            # The map's cache key holds `data_args`, so the flag goes on a view of them that only the loader sees.
            view = SimpleNamespace(**{**vars(data_args), "overwrite_cache": data_args.overwrite_cache or ignore_cache})
            with patching.replaced(self._loader, "_get_dataset_processor", lambda *_, **__: traced_processor):
                try:
                    return original(dataset, view, training_args, *args, **kwargs)
                except RuntimeError as error:
                    # With a cause, it is Python's error for a StopIteration inside the map, and not LLaMA-Factory's.
                    if has_ids(dataset) and isinstance(error.__context__, StopIteration) and not error.__cause__:
                        return None  # no row is left, and the traced map says why
                    raise

        workers = data_args.preprocessing_num_workers
        traced = TracedMap(session, row_map, self.provenance, workers, "preprocessing_num_workers")
        if is_stream(dataset):
            with last_map(row_map, event_queue) as found:
                result = mapped(False)
            self.provenance.remember_stream(result, found[0])
        else:
            result = traced.run(dataset, mapped)
        if isinstance(row_map, Pretraining) and row_map.keeps_tail and has_ids(result):
            result = self._pack(result, stock, not data_args.overwrite_cache or training_args.local_process_index != 0)
        result = self.provenance.take_ids(result, is_training)
        if seen:
            stock.print_data_example(result[0] if hasattr(result, "__len__") else seen[0])
        return result

    def _pack(self, documents: "Dataset", processor: "PretrainDatasetProcessor", from_cache: bool) -> "Dataset":
        packer = Packer(processor, len(documents))
        options = {"batched": True, "remove_columns": documents.column_names, "load_from_cache_file": from_cache}
        blocks = documents.map(packer, desc="Packing", **options)
        catalog = self.provenance.catalog
        self.provenance.record_spread(SampleRowIds.read(catalog, documents), SampleRowIds.read(catalog, blocks))
        return blocks

    def get_dataset(self, original: Original, /, *args: Any, **kwargs: Any) -> "DatasetModule":
        """Load all splits. Check a `tokenized_path` or stamp a new one, and then check the limit on bad rows."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        model_args, data_args, training_args = given["model_args"], given["data_args"], given["training_args"]
        packs.refuse_neat_omni(given["template"], data_args)
        tags = {kind: getattr(given["template"].mm_plugin, f"{kind}_token") for kind in ("video", "image", "audio")}
        to_id = given["tokenizer"].convert_tokens_to_ids
        self._framework.media_tokens = {kind: to_id(tag) for kind, tag in tags.items() if tag}
        path = data_args.tokenized_path
        existed = path is not None and self._loader.has_tokenized_data(path)
        if existed:
            tokenized_path.check(path, self._session.tokens_key, model_args)
        module = original(*args, **kwargs)
        if existed:
            tokenized_path.require_its_videos(path, module)
            tokenized_path.restore(path, module, self.provenance, kwargs.get("processor"))
        elif path is not None and training_args.should_save:
            tokenized_path.stamp(path, self._session.tokens_key, model_args, module, self.provenance)
        if self.has_ledger:  # before the model is loaded
            self._check_limits(module, training_args)
        return module

    def _check_limits(self, module: "DatasetModule", args: "TrainingArguments") -> None:
        splits = {TRAINING: module.get("train_dataset")} if args.do_train else {}
        if args.do_eval or args.do_predict:
            sets = evaluation_sets(module.get("eval_dataset"))
            splits.update(sets if args.do_eval else {"predict": sets.get("eval")})
        summaries = {name: self._framework.summarize(dataset, name == TRAINING) for name, dataset in splits.items()}
        stop_if_too_many_are_bad(self._session, self.provenance.catalog, summaries, args.output_dir)
