"""`trainfeed show`: writes one page of what the model gets from some rows.

Read `command` first, then `encoder` (what each framework provides) and `selection` (which rows). `text` and `media`
describe the parts of one row.
"""
