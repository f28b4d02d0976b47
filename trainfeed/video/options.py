"""The choices that a caller of the reader has. Importing this loads no decoder."""

from typing import Literal

Backend = Literal["auto", "pyav", "torchcodec", "decord"]
Sampling = Literal["exact", "fast"]
