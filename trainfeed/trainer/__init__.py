"""One lifecycle of a run, and its binding to `transformers.Trainer`."""
