"""The LLaMA-Factory adapter: it adds the `trainfeed` key to the config, and patches the runs that set it.

Read `key` first, then `patches`, which lists every patch. Then read `data`, `video`, `families` and `commands`.
"""
