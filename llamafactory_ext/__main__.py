"""Runs the stock command line as `python -m llamafactory_ext train x.yaml`, for where start-up hooks do not run."""

import os
import sys

from llamafactory_ext.key import add_key
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches


def _relaunch_through_us(original: Original, /, args: object, **kwargs: object) -> object:
    """Make torchrun start this module, because its new interpreters need the key too."""
    launcher = sys.modules["llamafactory.launcher"].__file__
    if isinstance(args, list) and launcher in args:
        at = args.index(launcher)
        args = [*args[:at], "-m", "llamafactory_ext", "train", *args[at + 1 :]]
    return original(args, **kwargs)


def main() -> None:
    """Add the `trainfeed` key, and run LLaMA-Factory's command."""
    add_key(packages.module("llamafactory.hparams.parser"))
    if "LOCAL_RANK" in os.environ and sys.argv[1:2] == ["train"]:  # already under torchrun
        del sys.argv[1]
        packages.module("llamafactory.train.tuner").run_exp()
    else:
        Patches().wrap_inside(packages.module("llamafactory.launcher"), "subprocess", "run", _relaunch_through_us)
        packages.module("llamafactory.cli").main()


if __name__ == "__main__":
    main()
