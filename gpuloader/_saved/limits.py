"""Bounds far above real use, so that a damaged or foreign file is refused before it costs time or memory."""

from gpuloader._store.structure import MAX_DEPTH

HEADER_BYTES = 2**24
NESTING = MAX_DEPTH
NAMES = 4096
"""Of fields and the containers around them; and again of outputs."""
NAME_CHARACTERS = 1024
AXES = 32
EMPTY_SIZE = 2**24
"""For a count or a size that exceeds the file's own, as only those of empty arrays can."""
OPTIONS = {"rate": 2**20, "pad_to": 2**31, "pad_to_multiple": 2**31}
"""Lengths are multiplied by these, or rounded to them, in int64."""
