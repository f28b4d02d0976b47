"""Runs `trainfeed demo`, and makes the tiny models and videos that the tests and the benchmarks also use.

Start with `comparison`, which is the demo. `models` and `inputs` make what it trains.
"""
