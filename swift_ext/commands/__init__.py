"""ms-swift's part of the commands. Read `preflight` (for `check` and `prepare`), then `show` and `tune`."""
