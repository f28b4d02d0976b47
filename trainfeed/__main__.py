"""Runs the `trainfeed` command for `python -m trainfeed`."""

from trainfeed.cli import main

raise SystemExit(main())
