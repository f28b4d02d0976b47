"""`trainfeed show`: one page of what the model gets from some rows."""
