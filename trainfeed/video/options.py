"""Lists the backends and sampling modes that a caller can choose. Importing this loads no decoder."""

from typing import Literal

Backend = Literal["auto", "pyav", "torchcodec", "decord"]
Sampling = Literal["exact", "fast"]
