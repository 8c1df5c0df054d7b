"""Telling that the host's memory ran out, which Python and torch report differently."""

import re

_TORCH_REFUSAL = re.compile(r"DefaultCPUAllocator: .*?allocate (\d+) bytes")


class NoRoom(MemoryError):
    """Memory ran out at a known sample or file. The message names it, and the size if that is known."""


def bytes_refused(error: BaseException) -> int | None:
    """Return how many bytes torch failed to allocate, or None for another error. torch raises a `RuntimeError`."""
    found = _TORCH_REFUSAL.search(str(error)) if isinstance(error, RuntimeError) else None
    return None if found is None else int(found[1])


def explained(error: BaseException) -> str | None:
    """Return a sentence on the allocation that failed, or None for any other error."""
    if (nbytes := bytes_refused(error)) is not None:
        return f"there is no memory for {nbytes:,} bytes."
    if isinstance(error, MemoryError):
        return f"{str(error).rstrip('.') or 'there is no memory for it'}."
    return None
