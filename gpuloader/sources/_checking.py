"""What a source learns from its files before any sample is asked for: which rows are bad, and how long each is."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuloader._errors import DataError
from gpuloader._types import Ints
from gpuloader.sources._audio import ROUNDING_SECONDS, Decoder
from gpuloader.sources._opening import NotDamage, progress
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._values import compact

Find = Callable[[int], tuple[Rows, int]]
"""Gives the `Rows` that hold a row of the source, and its position among them."""

_PROBES = 16
_ROWS_AT_ONCE = 1024
_MOST_THREADS = 16
_LOWEST_RATE = 8000
SKIP_ADVICE = "To leave such rows out, pass skip_bad=True."


class Skipped(NamedTuple):
    """A row that `skip_bad` left out."""

    row: int
    """The position that the row has among all that were listed, counted from 0."""
    file: str
    cause: str


class Lengths(NamedTuple):
    """One field's length in every row, bad ones included."""

    values: Ints
    slack: int = 0
    """How much longer a sample may turn out, if the lengths come from rounded durations."""


@dataclasses.dataclass
class Findings:
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)


def check_rows(rows: range, check: Callable[[int], Skipped | None], *, in_order: bool) -> list[Skipped]:
    """Return what `check` finds in each row. It runs on threads, since decoders release the GIL."""
    threads = 1 if in_order else min(os.cpu_count() or 1, _MOST_THREADS)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        blocks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        results = (result for block in blocks for result in pool.map(check, block))
        found = list(filter(None, progress(results, "Checking", "samples", len(rows))))
    # A row is only left out for a fault that repeats on its own, and not for a hiccup of the disk or of a thread.
    return found if in_order else list(filter(None, (check(each.row) for each in found)))


def problem_of(row: int, label: str, error: DataError) -> Skipped:
    """Return a row as skipped for an error, unless another option, and not another file, is what it needs."""
    if isinstance(error, NotDamage):
        raise error
    return Skipped(row, label, str(error).removeprefix(f"{label}: "))


def header_length(find: Find, field: str, decoder: Decoder, row: int) -> int:
    rows, at = find(row)
    files = rows.files()[field]
    return decoder.length(files.file(at, partly=True), rows.label(files, at), files.segment(at))


def audio_lengths(find: Find, count: int, field: str, decoder: Decoder, claimed: Files | None) -> Lengths:
    """Return a field's lengths: from the durations in `claimed` where those bear checking, and else from headers."""
    measured = functools.partial(header_length, find, field, decoder)
    seconds, slack = (np.full(count, np.nan), 0) if claimed is None else _claims(claimed, decoder)
    lengths = np.rint(np.nan_to_num(seconds) * decoder.sample_rate).astype(np.int64)
    is_known = seconds > 0

    def distrust_unless_right(among: np.ndarray) -> None:
        rows = np.flatnonzero(among & is_known)
        for row in rows[np.unique(np.linspace(0, len(rows) - 1, min(_PROBES, len(rows))).astype(int))].tolist():
            with contextlib.suppress(DataError):
                if not -ROUNDING_SECONDS * decoder.sample_rate - slack <= measured(row) - lengths[row] <= slack:
                    is_known[rows] = False
                    return

    distrust_unless_right(is_known)  # A column named duration may be in another unit, or describe other files.
    if claimed is not None and not len(claimed.segments):
        # Manifests that were joined may be rounded differently, and the slack is that of the finest.
        for decimals in (n for n in range(5) if decoder.sample_rate / 10**n > slack + 1):
            distrust_unless_right(is_round := np.round(seconds, decimals) == seconds)
            seconds = np.where(is_round, np.nan, seconds)
    slack = slack if is_known.any() else 0
    try:
        for row in progress(np.flatnonzero(~is_known), "Measuring", "recordings"):
            lengths[row] = measured(int(row))
    except NotDamage:
        raise
    except DataError as error:
        raise DataError(f"{error} {SKIP_ADVICE}") from None
    return Lengths(lengths, slack)


def _claims(files: Files, decoder: Decoder) -> tuple[np.ndarray, int]:
    """Return the seconds that a manifest gives each row, or NaN, and by how many samples they may fall short."""
    rate, unknown = decoder.sample_rate, np.full(len(files), np.nan)
    resampling = 0 if decoder.rate_from is not None else math.ceil(rate / _LOWEST_RATE) + 1
    if len(files.segments):
        offset, duration, stop, in_samples = compact(files.segments).values.T[:4]
        spans = (np.rint(stop * rate) - np.rint(np.nan_to_num(offset) * rate)) / rate
        seconds = np.where(in_samples == 1, np.nan, np.where(np.isnan(duration), spans, duration))
        may_be_whole = (np.isnan(offset) & (duration > 0)).any()
        return seconds, resampling + (math.ceil(ROUNDING_SECONDS * rate) + 1 if may_be_whole else 0)
    if not len(files.seconds) or (column := compact(files.seconds)).offsets is not None:
        return unknown, 0
    seconds = np.where((column.values > 0) & (column.values < 2**31), column.values, np.nan)
    written = seconds[seconds > 0]
    decimals = next((n for n in range(9) if (np.round(written, n) == written).all()), 9)
    slack = max(round(rate / 10**decimals + 0.4), min(resampling, 1))  # soxr rounds a half up, and numpy to even.
    # Tenths of a second are so coarse that a budget would be wasted on the doubt.
    return (unknown, 0) if decimals < 2 else (seconds, slack)
