"""`trainfeed show`: writes one page of what the model gets from some rows.

Read `command` first, then `encoder` (what each framework provides) and `selection` (which rows). `row` describes one
row, with `text` and `media`. `layouts` turns pixel tensors back into pictures.
"""
