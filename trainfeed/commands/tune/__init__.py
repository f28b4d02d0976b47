"""`trainfeed tune`: runs short real trials of a config, and writes its fastest version and a safe one.

Read `command` and `records` first. `search` chooses each trial, using `compare`. `runner` and `launch` run it, `trial/`
measures it from inside, and `results` writes the output. `config_text` edits a config. Frameworks subclass `adapter`.
"""

TRIAL_VARIABLE = "_TRAINFEED_TRIAL"  # the path of a trial's spec; set only in trials
