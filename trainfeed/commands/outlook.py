"""Whether training would get past the rows that a command has found."""

import itertools

import numpy as np

from trainfeed.commands.job import Job
from trainfeed.rows.accounting.bad_rows import TRAINING, BadRows
from trainfeed.rows.accounting.preprocessing_summary import PreprocessingSummary
from trainfeed.rows.events import HELD_OUT, LOSING, OVER_LENGTH, RowEvent


def account_of(job: Job) -> PreprocessingSummary:
    provenance = job.framework.provenance
    return provenance.account(provenance.origins(job.framework.samples(job.datasets["train"]).base, True))


def why_training_stops(job: Job, notes: list[RowEvent]) -> str | None:
    if job.is_strict and any(note.action in LOSING and (note.bad or note.reason == OVER_LENGTH) for note in notes):
        return "Training will stop at the first row that fails, because strict is true."
    provenance = job.framework.provenance
    for name, dataset in job.datasets.items():
        account = provenance.account(provenance.origins(job.framework.samples(dataset).base, name == TRAINING))
        bad_rows = BadRows(provenance.catalog, job.session.settings.max_bad_rows, name)
        if job.streams:
            bad_rows.streamed = account.chosen
        else:
            bad_rows.chosen = account.chosen
        own = np.setdiff1d(account.rows, account.asked_for[HELD_OUT])
        bad_rows.add(itertools.compress(notes, np.isin([note.row or 0 for note in notes], own)))
        if bad_rows.is_over_limit:
            return f"Training will stop: {bad_rows.describe()} Fix or remove them, or raise max_bad_rows."
    return None
