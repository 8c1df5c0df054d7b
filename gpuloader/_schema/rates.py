"""Sample rates: that of joined recordings, and the cells that carry their own."""

import collections
from collections.abc import Collection, Iterable, Mapping

from gpuloader._errors import DataError


def common_rates(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The sample rate of each field of joined datasets. A field that has several is refused."""
    found = collections.defaultdict(set)
    for name, rate in (each for part in parts for each in part.items()):
        found[name].add(rate)
    for name in (name for name, rates in found.items() if len(rates) > 1):
        raise DataError(
            f"field {name!r} joins recordings at {' and '.join(f'{rate:,}' for rate in sorted(found[name]))} Hz. "
            f"Bring them to one rate, as with read(..., sample_rate={min(found[name])}) for each."
        )
    return {name: rates.pop() for name, rates in found.items()}


def cells(names: Collection[str]) -> dict[str, str]:
    """For each field that is the `array` of an `{array, sampling_rate}` cell, the field that has its rate."""
    arrays = (name for name in names if name.rpartition(".")[2] == "array")
    return {name: rate for name in arrays if (rate := name.removesuffix("array") + "sampling_rate") in names}
