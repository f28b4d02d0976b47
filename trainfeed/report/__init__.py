"""Turns a run's logs into findings, summary.json and report.html. It needs no torch, and works on a finished run.

Read it in the order of the data: `digest` adds up the logs in `tallies`, `rules` finds the causes of lost time, and
`summary` puts both together. `page`, `console_text` and `trace` show the result. `page.Reporter` does this during a
run. `framework_terms` and `templates` also serve the commands.
"""
