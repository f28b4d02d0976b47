"""`python -m llamafactory_ext train x.yaml`: the stock command line, for where start-up hooks do not run."""

import os
import sys
from collections.abc import Callable
from typing import Any

from llamafactory_ext.key import add_key
from trainfeed import patching


def _relaunch_through_us(original: Callable[..., Any], /, args: Any, **kwargs: Any) -> Any:
    """torchrun starts new interpreters, which need the key too."""
    launcher = sys.modules["llamafactory.launcher"].__file__
    if isinstance(args, list) and launcher in args:
        at = args.index(launcher)
        args = [*args[:at], "-m", "llamafactory_ext", "train", *args[at + 1 :]]
    return original(args, **kwargs)


def main() -> None:
    add_key(patching.module("llamafactory.hparams.parser"))
    if "LOCAL_RANK" in os.environ and sys.argv[1:2] == ["train"]:  # already under torchrun
        del sys.argv[1]
        patching.module("llamafactory.train.tuner").run_exp()
    else:
        patching.wrap(patching.module("llamafactory.launcher").subprocess, "run", _relaunch_through_us, permanent=True)
        patching.module("llamafactory.cli").main()


if __name__ == "__main__":
    main()
