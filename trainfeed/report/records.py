"""Names the type of a run's summary. `summary.summarize` is the one place that lists its fields."""

from trainfeed.runtime.json_files import Record

Summary = Record  # the contents of summary.json: the fields of run.json, and those made from the logs
