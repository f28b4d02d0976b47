"""Measures a training run (step times, resources and stalls) and writes the logs that `trainfeed.report` reads.

Start with `run_monitor`, which joins the parts. `clock` splits each step's time into a `step_line`, with the help of
`spans`. `resources` and `stalls` work in background threads. `facts` describes the run for run.json.
"""
