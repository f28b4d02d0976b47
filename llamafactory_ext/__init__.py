"""The LLaMA-Factory adapter: it adds the `trainfeed` key to the config, and patches the runs that set it.

Read `key` first, then `patches`, which lists every patch, and `framework`. Then read `data` and `video`. `stages` fixes
KTO and reward models, `inference` has prediction, chat and export, and `commands` serves the `trainfeed` command.
"""
