"""The errors that users see, and helpers for wording errors and warnings."""

import contextlib
import difflib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch


class DataError(ValueError):
    """The data, or what was declared about it, is wrong. The message says where, and how to fix it."""

    __module__ = "gpuloader"


class MemoryPlanError(torch.cuda.OutOfMemoryError):
    """The data does not fit where it was told to go. The message gives the bytes, and the ways out."""

    __module__ = "gpuloader"


class BadSample(Exception):
    """A problem that was found where only the sample's index is known. `naming_samples` turns it into a `DataError`."""

    def __init__(self, field: str, index: int, problem: str) -> None:
        super().__init__(field, index, problem)
        self.field, self.index, self.problem = field, index, problem


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject`, a file's or a field's name, before the message of a `DataError` that the block raises."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{subject}: {str(error).removeprefix(f'{subject}: ')}") from None


@contextlib.contextmanager
def naming_samples(label_of: Callable[[int], object]) -> Iterator[None]:
    """Raise each `BadSample` as a `DataError` that also gives the sample's file or name, if it has one."""
    try:
        yield
    except BadSample as bad:
        where = sample_named(bad.index, label_of(bad.index))
        if bad.field:
            where = f"field {bad.field!r}, {where}"
        raise DataError(f"{where}: {bad.problem}") from None


def add_note(error: Exception, note: str) -> None:
    """Have `note` shown with the error's traceback, on Python 3.10 too."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = LookupError(note)
        cause.__cause__, cause.__context__ = error.__cause__, error.__context__
        error.__cause__ = cause


def sample_named(index: int, label: object) -> str:
    return f"sample {index}" if label is None else f"sample {index} ({label})"


def unknown_name(what: str, name: object, known: Iterable[object]) -> str:
    """Return the message for a name that is not among `known`, with the nearest match."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} The choices are: {', '.join(map(repr, names)) or 'none'}."


def check_version(what: str, found: object, known: int) -> None:
    """Raise `DataError` unless stored data has the version that this release reads."""
    if found != known:
        raise DataError(f"the {what} has version {found!r}, but this release reads version {known}; upgrade gpuloader")


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "gpuloader":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
