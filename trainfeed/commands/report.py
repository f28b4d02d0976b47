"""`trainfeed report`: makes a run's report from its logs. The run may be in progress, finished or crashed."""

from collections.abc import Iterator
from pathlib import Path

from trainfeed.report import console_text, page, summary, trace
from trainfeed.report.summary import Summary
from trainfeed.runtime import json_files


def report(runs: list[Path], with_trace: bool, steps: range | None) -> Iterator[str]:
    """Write each run's report, and yield the lines to print. Two runs are also compared. `steps` implies a trace."""
    summaries = []
    for path, folder in [(path, summary.find_run(path)) for path in runs]:
        summaries.append(loaded := summary.load(folder))
        yield f"{str(path)!r}: {console_text.describe_status(loaded)}"
        yield from (f"  {line}" for line in loaded.get("error", "").splitlines())
        yield from console_text.describe(loaded)
        yield from console_text.of_rows(loaded)
        yield from console_text.of_spikes(loaded)
        if summary.has_row_logs(evaluation := folder / json_files.EVALUATION_FOLDER):
            yield f"An evaluation or prediction ran apart from this training. To see it, report on {str(evaluation)!r}."
        try:
            page.write(folder, loaded)
            yield f"Report: {str(folder / page.PAGE)!r}"
            if with_trace or steps:
                yield from _trace(folder, loaded, steps)
        except OSError as error:
            yield f"The report cannot be written to {str(folder)!r}: {error.strerror}"
        yield ""
    if len(summaries) == 2:
        yield from console_text.compare(*summaries)


def _trace(folder: Path, loaded: Summary, asked: range | None) -> Iterator[str]:
    last = loaded["totals"]["last_step"] or 0
    steps = range(asked.start, min(asked.stop, last + 1)) if asked else trace.last_that_fit(loaded)
    if not steps:
        yield f"No trace is written: the last step that was timed is {last:,}." if last else "No step was timed."
        return
    file = trace.write(folder, steps)
    yield f"Trace of steps {steps[0]:,} to {steps[-1]:,}: {str(file)!r}. Open it in Perfetto (ui.perfetto.dev)."
    if asked is None and steps[0] > 1:
        yield "The whole run would be too large to open. --steps FIRST-LAST traces other steps."
