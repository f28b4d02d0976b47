"""`trainfeed demo`, and the generated models and videos that it, the tests and the benchmarks use."""
