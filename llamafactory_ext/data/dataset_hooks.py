"""Follows each row from its file to the tokenized dataset."""

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from llamafactory_ext.data import tokenized_path
from llamafactory_ext.data.pretraining import Packer, Pretraining
from llamafactory_ext.data.tokenizing import Tokenizing
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.accounting.ledger import stop_if_too_many_are_bad
from trainfeed.rows.accounting.totals import TRAINING
from trainfeed.rows.columns import video_bytes
from trainfeed.rows.data_files import DataSource, named_if_unreadable
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.preprocessing.streamed import last_map
from trainfeed.rows.preprocessing.traced_map import TracedMap
from trainfeed.rows.row_ids import ROW, SampleRowIds, column, has_ids, is_stream
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original
from trainfeed.trainer.evaluation import evaluation_sets

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from llamafactory.data import Template
    from llamafactory.data.data_utils import DatasetModule
    from llamafactory.data.parser import DatasetAttr
    from llamafactory.data.processor import PretrainDatasetProcessor
    from llamafactory.hparams import DataArguments, ModelArguments, TrainingArguments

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

    def __init__(self, session: ReadingSession, framework: Framework, has_ledger: bool) -> None:
        self._framework, self.provenance = framework, framework.provenance
        self.has_ledger = has_ledger  # whether a ledger will follow, and with it the limit on bad rows
        self._session = session
        self._video_columns: list[str] = []  # of the dataset that is being loaded
        self._loader = packages.module("llamafactory.data.loader")

    def install(self) -> None:
        patches = self._session.patches
        tokenized_path.install(patches)
        patches.wrap(self._loader, "_load_single_dataset", self._load_single)
        patches.wrap(self._loader, "load_dataset", self._load)
        patches.wrap(self._loader, "align_dataset", self._align)
        patches.wrap(self._loader, "_get_preprocessed_dataset", self._tokenize)
        patches.wrap_everywhere(self._loader, "get_dataset", self._get)
        patches.wrap_everywhere(self._loader, "get_dataset", self._session.timing("dataset_map"))

    def _load_single(self, original: Original, /, attr: "DatasetAttr", *args: object, **kwargs: object) -> "Rows":
        self._video_columns = [attr.videos] if attr.videos else []
        with patching.wrapped(packages.module("datasets").Dataset, "to_iterable_dataset", _at_least_one_shard):
            return original(attr, *args, **kwargs)

    def _load(self, original: Original, /, path: str, **kwargs: Any) -> "Rows":
        files = kwargs.get("data_files") or []
        name = path
        if files:
            name = files[0] if len(files) == 1 else os.path.dirname(files[0])
        with named_if_unreadable(name):
            dataset = original(path, **kwargs)
        # Here, since a local file is about to become a stream if the run streams.
        dataset = video_bytes.without_bytes(self._session, dataset, self._video_columns, name)
        if is_stream(dataset) and dataset.features:  # guessing them could refuse rows that stock takes
            return self.provenance.add_stream_ids(dataset, name)
        if not hasattr(dataset, "__len__"):
            return dataset
        return self.provenance.add_ids(dataset, DataSource(name, len(dataset), files if len(files) > 1 else [], path))

    def _align(
        self, original: Original, /, dataset: "Rows", dataset_attr: "DatasetAttr", *args: object, **kwargs: object
    ) -> "Rows":
        dataset = video_bytes.without_bytes(self._session, dataset, self._video_columns, dataset_attr.dataset_name)
        if is_stream(dataset):
            with patching.wrapped(packages.module("llamafactory.data.converter"), "get_dataset_converter", _keep_ids):
                return original(dataset, dataset_attr, *args, **kwargs)
        aligned = original(dataset, dataset_attr, *args, **kwargs)
        if has_ids(dataset):
            return aligned.add_column(ROW, column(dataset, ROW).to_numpy())
        if hasattr(aligned, "__len__"):  # from a hub or a cloud file
            return self.provenance.add_ids(aligned, DataSource(dataset_attr.dataset_name, len(aligned)))
        return aligned

    def _tokenize(
        self,
        original: Original,
        dataset: "Rows",
        data_args: "DataArguments",
        training_args: "TrainingArguments",
        /,
        *args: Any,
        **kwargs: Any,
    ) -> "Rows":
        if dataset is None:
            return None
        self.provenance.assign(dataset, training=not kwargs.get("is_eval", False))
        stage, template, tokenizer, processor = args
        generates = training_args.predict_with_generate and kwargs.get("is_eval", False)
        stock = self._loader._get_dataset_processor(
            data_args, stage, template, tokenizer, processor, do_generate=generates
        )
        session, event_queue = self._session, self.provenance.event_queue
        row_map = Pretraining(session, event_queue, stock) if stage == "pt" else Tokenizing(session, event_queue, stock)
        seen: list[Row] = []
        traced_processor = SimpleNamespace(preprocess_dataset=row_map, print_data_example=seen.append)

        def mapped(ignore_cache: bool) -> "Rows":
            # The map's cache key holds `data_args`, so the flag goes on a view of them that only the loader sees.
            view = SimpleNamespace(**{**vars(data_args), "overwrite_cache": data_args.overwrite_cache or ignore_cache})
            with patching.replaced(self._loader, "_get_dataset_processor", lambda *_, **__: traced_processor):
                try:
                    return original(dataset, view, training_args, *args, **kwargs)
                except RuntimeError as error:
                    if has_ids(dataset) and str(error).startswith("Cannot find"):
                        return None  # no row is left, and the traced map says why
                    raise

        traced = TracedMap(
            session, row_map, self.provenance, data_args.preprocessing_num_workers, "preprocessing_num_workers"
        )
        if is_stream(dataset):
            with last_map(row_map, event_queue) as found:
                result = mapped(False)
            self.provenance.remember_stream(result, found[0])
        else:
            result = traced.run(dataset, mapped)
        if isinstance(row_map, Pretraining) and row_map.keeps_tail and has_ids(result):
            result = self._pack(result, stock, not data_args.overwrite_cache or training_args.local_process_index != 0)
        result = self.provenance.take_ids(result, training=not kwargs.get("is_eval", False))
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

    def _get(
        self,
        original: Original,
        /,
        template: "Template",
        model_args: "ModelArguments",
        data_args: "DataArguments",
        training_args: "TrainingArguments",
        *args: object,
        **kwargs: object,
    ) -> "DatasetModule":
        path = data_args.tokenized_path
        existed = path is not None and self._loader.has_tokenized_data(path)
        if existed:
            tokenized_path.check(path, self._session.tokens_key, model_args)
        module = original(template, model_args, data_args, training_args, *args, **kwargs)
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
