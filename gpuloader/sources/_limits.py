"""Bounds far above real use, so that a damaged or foreign file is refused before it costs time or memory."""

from gpuloader._store.structure import MAX_DEPTH

LINE_CHARACTERS = 2**24
NESTING = MAX_DEPTH
NPY_HEADER_BYTES = 10_000
EXPANDED_TENSOR_BYTES = 2**28
"""For a tensor that is larger than its file, as the result of `expand` can be."""
