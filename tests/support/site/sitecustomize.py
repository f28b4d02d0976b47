"""Puts the spy into the interpreters that a stock command line starts."""

import trainfeed_hook


def _install(trainer_module):
    from support import spy

    spy.install(trainer_module.Trainer)


trainfeed_hook.when_imported("transformers.trainer", _install)
