"""`trainfeed check`. Read `command` first. `findings` and `remarks` report, and `output` and `copies` write."""
