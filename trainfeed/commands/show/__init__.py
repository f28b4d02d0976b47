"""`trainfeed show`: writes one page of what the model gets from some rows.

Read `command` first, and then `encoder` (what each framework provides) and `row`, which uses `text` and `media`.
"""
