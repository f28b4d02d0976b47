"""`trainfeed check` and `trainfeed prepare`: a run's data, without its model."""
