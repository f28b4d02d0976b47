"""Deals rows to ranks and builds their batches, inside the framework's own loader."""
