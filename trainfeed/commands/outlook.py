"""Predicts whether the bad rows that a command has found would stop training."""

import itertools

import numpy as np

from trainfeed.commands.job import Job
from trainfeed.rows.accounting.ledger import BadRows
from trainfeed.rows.accounting.totals import TRAINING, PreprocessingSummary
from trainfeed.rows.events import HELD_OUT, LOSING, OVER_LENGTH, RowEvent


def preprocessing_summary(job: Job) -> PreprocessingSummary:
    """Return what preprocessing did to the training rows."""
    provenance = job.framework.provenance
    return provenance.summarize(provenance.row_ids_of(job.framework.samples(job.datasets["train"]).base, True))


def why_training_stops(job: Job, events: list[RowEvent]) -> str | None:
    """Return a message if these row events would stop training, or else None."""
    if job.is_strict and any(event.action in LOSING and (event.bad or event.reason == OVER_LENGTH) for event in events):
        return "Training will stop at the first row that fails, because strict is true."
    provenance = job.framework.provenance
    for name, dataset in job.datasets.items():
        summary = provenance.summarize(provenance.row_ids_of(job.framework.samples(dataset).base, name == TRAINING))
        bad_rows = BadRows(provenance.catalog, job.session.settings.max_bad_rows, name)
        if job.streams:
            bad_rows.streamed = summary.chosen
        else:
            bad_rows.chosen = summary.chosen
        own = np.setdiff1d(summary.rows, summary.asked_for[HELD_OUT])
        bad_rows.add(itertools.compress(events, np.isin([event.row or 0 for event in events], own)))
        if bad_rows.is_over_limit:
            return f"Training will stop: {bad_rows.describe()} Fix or remove them, or raise max_bad_rows."
    return None
