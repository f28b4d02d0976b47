"""`trainfeed verify`: the first steps of a config with and without trainfeed, side by side."""
