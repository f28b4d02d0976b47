"""Follows each row from its file to the dataset that the trainer gets."""

from typing import Any

import numpy as np

from swift_ext.encoding import Preprocessing
from swift_ext.homes import home
from trainfeed import patching, ranks
from trainfeed.patching import Original
from trainfeed.preprocess.traced import TracedMap
from trainfeed.schedule.files import DataSource, named_if_unreadable
from trainfeed.schedule.notes import OVER_LENGTH, Note
from trainfeed.schedule.provenance import ROW, Provenance, column, has_ids


class DatasetHooks:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._loading: str | None = None

    def install(self) -> None:
        preprocessor, pipeline, cached = (
            home("preprocessor").RowPreprocessor,
            home("sft").SwiftSft,
            home("cached_datasets"),
        )
        patching.replace(preprocessor, "standard_keys", [*preprocessor.standard_keys, ROW])
        patching.wrap(preprocessor, "__call__", self._map)
        for name in ("_load_dataset_path", "_load_repo_dataset"):
            patching.wrap(home("dataset_loader").DatasetLoader, name, self._load)
        patching.wrap(cached, "load_from_disk", self._load)
        patching.wrap(cached, "_select_dataset", self._select)
        patching.wrap(pipeline, "_save_val_dataset", self._save_without_ids)
        patching.wrap(
            pipeline, "_post_process_datasets", lambda original, sft, datasets: original(sft, self._bare(datasets))
        )
        patching.wrap(pipeline, "_prepare_dataset", lambda original, sft: self._bare(original(sft)))
        patching.wrap(pipeline, "_show_dataset", self._show)

    def _tagged(self, dataset: Any) -> Any:
        if self._loading is None or has_ids(dataset) or not hasattr(dataset, "__len__"):
            return dataset
        return self._provenance.tag(dataset, DataSource(self._loading, len(dataset)))

    def _load(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._loading = next(value for value in args if isinstance(value, str))
        try:
            with named_if_unreadable(self._loading):
                return self._tagged(original(*args, **kwargs))
        finally:
            self._loading = None

    def _map(self, original: Original, preprocessor: Any, /, dataset: Any, **kwargs: Any) -> Any:
        dataset, step = self._tagged(dataset), Preprocessing(preprocessor, kwargs.get("strict", False))
        if hasattr(dataset, "__len__") and not has_ids(dataset):  # not the run's data
            return original(preprocessor, dataset, **kwargs)
        if type(preprocessor).batched_preprocess is not home("preprocessor").RowPreprocessor.batched_preprocess:
            return self._after_whole_batches(original(preprocessor, dataset, **kwargs), dataset)

        def mapped(afresh: bool) -> Any:
            with patching.replaced(preprocessor, "batched_preprocess", step):
                return original(
                    preprocessor, dataset, **{**kwargs, **({"load_from_cache_file": False} if afresh else {})}
                )

        def agree(is_stale: bool) -> bool:
            return any(ranks.joined([is_stale]))

        count = kwargs.get("num_proc")
        return TracedMap(step, self._provenance, count, "dataset_num_proc", step.only_measures, agree).run(
            dataset, mapped
        )

    def _after_whole_batches(self, result: Any, dataset: Any) -> Any:
        """A preprocessor that works across rows, as KTO's does, cannot be given one at a time."""
        if not has_ids(dataset) or has_ids(result):
            return result
        if len(result) == len(dataset):
            return result.add_column(ROW, column(dataset, ROW).to_numpy())
        return self._provenance.tag(result, DataSource("a custom preprocessor's output", len(result)))

    def _select(self, original: Original, /, *args: Any) -> Any:
        kept, whole = original(*args), next(value for value in args if has_ids(value))
        dropped = np.setdiff1d(column(whole, ROW).to_numpy(), column(kept, ROW).to_numpy())
        self._provenance.notes += [Note(row, "dropped", OVER_LENGTH) for row in dropped.tolist()]
        return kept

    def _save_without_ids(self, original: Original, pipeline: Any, /, dataset: Any) -> Any:
        return original(pipeline, dataset.remove_columns(ROW) if has_ids(dataset) else dataset)

    def _bare(self, datasets: list[Any]) -> list[Any]:
        return [self._provenance.untag(dataset, training=at == 0) for at, dataset in enumerate(datasets)]

    def _show(self, original: Original, pipeline: Any, /, train: Any, *rest: Any) -> None:
        """It prints one row. If that is bad, training names it, where this would print a traceback or a wrong cause."""
        lazy = next((d for d in (train, getattr(train, "dataset", None)) if hasattr(d, "traceback_limit")), None)
        if lazy is None:
            original(pipeline, train, *rest)
            return
        try:
            with patching.replaced(lazy, "traceback_limit", 0):
                original(pipeline, train, *rest)
        except ValueError as error:
            if not str(error).startswith("Failed to retrieve"):
                raise
