"""Follows each row from its file to the tokenized dataset."""

import os
from types import SimpleNamespace
from typing import Any

from llamafactory_ext import tokenized
from llamafactory_ext.encoding import Encoding
from llamafactory_ext.pretraining import Packer, Pretraining
from trainfeed import patching
from trainfeed.host import Host
from trainfeed.monitor import phases
from trainfeed.patching import Original
from trainfeed.preprocess.traced import TracedMap
from trainfeed.schedule.files import DataSource, named_if_unreadable
from trainfeed.schedule.provenance import ROW, Origins, column, has_ids
from trainfeed.settings import Settings


class DatasetHooks:
    def __init__(self, host: Host, settings: Settings) -> None:
        self.host, self.provenance = host, host.provenance
        self.lists_all_errors = False
        self._settings = settings
        self._streams = False
        self._loader = patching.module("llamafactory.data.loader")

    def install(self) -> None:
        patching.wrap(self._loader, "load_dataset", self._load)
        patching.wrap(self._loader, "align_dataset", self._align)
        patching.wrap(self._loader, "_get_preprocessed_dataset", self._tokenize)
        patching.wrap_everywhere(self._loader, "get_dataset", self._get)
        patching.wrap_everywhere(self._loader, "get_dataset", phases.timed("dataset_map"))

    def _load(self, original: Original, /, path: str, **kwargs: Any) -> Any:
        files = kwargs.get("data_files") or []
        name = files[0] if len(files) == 1 else os.path.dirname(files[0]) if files else path
        with named_if_unreadable(name):
            dataset = original(path, **kwargs)
        if not hasattr(dataset, "__len__") or self._streams:
            return dataset
        return self.provenance.tag(dataset, DataSource(name, len(dataset), files if len(files) > 1 else [], path))

    def _align(self, original: Original, /, dataset: Any, dataset_attr: Any, *args: Any, **kwargs: Any) -> Any:
        aligned = original(dataset, dataset_attr, *args, **kwargs)
        if has_ids(dataset):
            return aligned.add_column(ROW, column(dataset, ROW).to_numpy())
        if hasattr(aligned, "__len__") and not self._streams:  # from a hub or a cloud file
            return self.provenance.tag(aligned, DataSource(dataset_attr.dataset_name, len(aligned)))
        return aligned

    def _tokenize(
        self, original: Original, dataset: Any, data_args: Any, training_args: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if dataset is None:
            return None
        stage, template, tokenizer, processor = args
        generates = training_args.predict_with_generate and kwargs.get("is_eval", False)
        stock = self._loader._get_dataset_processor(
            data_args, stage, template, tokenizer, processor, do_generate=generates
        )
        step = (
            Pretraining(stock, self._settings.keep_packing_tail)
            if stage == "pt"
            else Encoding(stock, self.lists_all_errors)
        )
        seen: list[Any] = []
        stand_in = SimpleNamespace(preprocess_dataset=step, print_data_example=seen.append)

        def mapped(afresh: bool) -> Any:
            # The map's cache key holds `data_args`, so the flag goes on a view of them that only the loader sees.
            view = SimpleNamespace(**{**vars(data_args), "overwrite_cache": data_args.overwrite_cache or afresh})
            with patching.replaced(self._loader, "_get_dataset_processor", lambda *_, **__: stand_in):
                try:
                    return original(dataset, view, training_args, *args, **kwargs)
                except RuntimeError as error:
                    if has_ids(dataset) and str(error).startswith("Cannot find"):
                        return None  # no row is left, and the traced map says why
                    raise

        traced = TracedMap(step, self.provenance, data_args.preprocessing_num_workers, "preprocessing_num_workers")
        result = traced.run(dataset, mapped)
        if isinstance(step, Pretraining) and step.keeps_tail and has_ids(result):
            result = self._pack(result, stock, not data_args.overwrite_cache or training_args.local_process_index != 0)
        result = self.provenance.untag(result, training=not kwargs.get("is_eval", False))
        if seen:
            stock.print_data_example(result[0] if hasattr(result, "__len__") else seen[0])
        return result

    def _pack(self, documents: Any, processor: Any, from_cache: bool) -> Any:
        packer = Packer(processor, len(documents))
        options = {"batched": True, "remove_columns": documents.column_names, "load_from_cache_file": from_cache}
        blocks = documents.map(packer, desc="Packing", **options)
        self.provenance.note_spread(*(Origins.read(self.provenance.sources, each) for each in (documents, blocks)))
        return blocks

    def _get(
        self,
        original: Original,
        /,
        template: Any,
        model_args: Any,
        data_args: Any,
        training_args: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        path, self._streams = data_args.tokenized_path, data_args.streaming
        existed = path is not None and self._loader.has_tokenized_data(path)
        if existed:
            tokenized.check(path, model_args)
        module = original(template, model_args, data_args, training_args, *args, **kwargs)
        if existed:
            tokenized.restore(path, module, self.provenance)
        elif path is not None and training_args.should_save:
            tokenized.stamp(path, model_args, module, self.provenance)
        return module
