"""Records each row's loss, and finds the rows and data sets that hurt a run.

During a run, `capture` reads the losses from the trainer's own computation, `recorder` matches them to rows, and
`store` writes them as Parquet. `analysis`, with `worst_rows` and `spikes`, reads them back for the report.
"""
