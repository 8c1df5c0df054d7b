"""How a file's faults are worded."""

import contextlib
from collections.abc import Iterator

from gpuloader._errors import DataError

REMAKE = "Copy the file again, or save or pack the dataset again."


def damaged(problem: str) -> DataError:
    return DataError(f"it is damaged: {problem}. {REMAKE}")


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put a file's or a field's name before the message of each `DataError`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{subject}: {error}") from None
