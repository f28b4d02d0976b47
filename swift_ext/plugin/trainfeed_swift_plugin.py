"""Switches trainfeed on. Give this file, or a copy, to ms-swift's --custom_register_path or --external_plugins."""

import importlib.util
import sys

if importlib.util.find_spec("swift_ext"):
    from swift_ext.register import register

    register(__file__)
else:  # a checkpoint's args.json names this file, and must still load where trainfeed is not installed
    print("trainfeed is not installed, so it stays off.", file=sys.stderr)
