"""`trainfeed verify`: runs the first steps of a config with and without trainfeed, and compares them.

Read `command` first. `with_trainfeed` runs inside the first run, `reference` inside the second, and `recorder` inside
both. `verdict` then compares them, with `fingerprints` and `causes`.
"""
