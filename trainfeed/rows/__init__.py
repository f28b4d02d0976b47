"""Where each row came from, whether it can be used, and what became of it."""
