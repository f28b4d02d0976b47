"""Whether training would get past the rows that a command has found."""

from trainfeed.commands.job import Job
from trainfeed.rows.account import Account
from trainfeed.rows.bad_rows import BadRows
from trainfeed.rows.notes import LOSING, OVER_LENGTH, Note
from trainfeed.runtime.console import count


def account_of(job: Job) -> Account:
    provenance = job.framework.provenance
    return provenance.account(provenance.origins(job.framework.samples(job.datasets["train"]).base, True))


def why_training_stops(job: Job, notes: list[Note]) -> str | None:
    if job.is_strict and any(note.action in LOSING and (note.bad or note.reason == OVER_LENGTH) for note in notes):
        return "Training will stop at the first row that fails, because strict is true."
    bad_rows, rows = (
        BadRows(job.framework.provenance.catalog, job.session.settings.max_bad_rows),
        account_of(job).chosen,
    )
    if job.streams:
        bad_rows.streamed = rows
    else:
        bad_rows.chosen = rows
    bad_rows.add(notes)
    if len(bad_rows) <= bad_rows.limit:
        return None
    return (
        f"Training will stop: {count(len(bad_rows), 'row')} cannot be used, and max_bad_rows is {bad_rows.limit}. "
        "Mend or remove them, or raise max_bad_rows."
    )
