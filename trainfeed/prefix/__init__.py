"""Implements `share_prefix` and `label_logits`: the model computes nothing twice, and no logits that have no label.

Read `tree` (what is shared), `shared_batch` (the batch without repeats), `attention` (how its tokens see each other),
`model_hooks` (how the model runs it), then `self_check`. `label_logits` stands alone. `models` says where each applies.
"""
