"""Finding the sample rates that a source declares, or that its samples carry."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuloader._errors import BadSample, DataError
from gpuloader._field import Field
from gpuloader._ingest.columns import is_stock, store_of
from gpuloader._storage.column import Column, Columns


def parts_of(source: Any) -> Iterator[Any]:
    """Yield the datasets under any subsets and concatenations that hand their samples on unchanged."""
    if is_stock(source, "torch.utils.data", Subset.__name__):
        yield from parts_of(source.dataset)
    elif is_stock(source, "torch.utils.data", ConcatDataset.__name__):
        yield from (part for each in source.datasets for part in parts_of(each))
    else:
        yield source


def is_source(dataset: Any) -> bool:
    """Tell whether `dataset` is what `sources.read` returns."""
    return type(dataset).__module__.startswith("gpuloader.sources")


def audio_features(source: Any) -> dict[str, Any]:
    """Return the features of the `Audio` columns that a Hugging Face `Dataset` decodes, and no user's code changes."""
    if not is_stock(source, "datasets", "Dataset") or (form := source.format)["type"] not in (None, "numpy", "torch"):
        return {}
    given = {
        name: each for name, each in source.features.items() if form["output_all_columns"] or name in form["columns"]
    }
    return {name: each for name, each in given.items() if type(each) is sys.modules["datasets"].Audio and each.decode}


def declared_rates(source: Any) -> dict[str, int]:
    """Return the rates that a source from `read`, a stored dataset or an `Audio` column gives. No sample is read."""

    def rates_of(part: Any) -> Mapping[str, int]:
        if is_source(part):
            return {} if part.sample_rate is None else dict.fromkeys(part._audio, part.sample_rate)
        if (store := store_of(part)) is not None:
            return store.schema.sample_rates
        return {name: each.sampling_rate for name, each in audio_features(part).items() if each.sampling_rate}

    return common_rates(map(rates_of, parts_of(source)))


def with_time_last(fields: Mapping[str, Field], source: Any) -> dict[str, Field]:
    """Return the fields, with the ragged axis of the `[C, T]` waveforms of a source or an `Audio` column."""
    parts = filter(is_source, parts_of(source))
    names = {name for part in parts if part._options.channel == "all" for name in part._audio}
    features = (pair for part in parts_of(source) for pair in audio_features(part).items())
    names |= {name for name, each in features if (getattr(each, "num_channels", None) or 1) > 1}
    return {
        name: dataclasses.replace(field, axis=-1) if name in names and field.axis is None else field
        for name, field in fields.items()
    }


def rates_in_cells(columns: Columns, earlier: Mapping[str, int] = {}) -> dict[str, int]:
    """Return the rate of each field of `{array, sampling_rate}` cells.

    Raises `BadSample` for a cell whose rate is not the `earlier` one, or else not the first cell's.
    """
    found = {}
    for name, beside in cells([name for name, each in columns.items() if isinstance(each, Column)]).items():
        column = columns[beside]
        assert isinstance(column, Column)
        if column.shape or column.dtype.is_complex:
            continue
        rates = (column.joined() if column.samples else column).values[:].cpu().double().numpy()
        rate = earlier.get(name, rates[0])
        if not (1 <= rate < 2**31):
            continue
        if (odd := rates != rate).any():
            raise BadSample(
                name,
                int(odd.argmax()),
                f"its sampling_rate is {rates[odd][0]:,.0f} Hz, but earlier samples have {rate:,.0f}. Resample them to "
                "one sample_rate. If your own code does that later, give the key sampling_rate another name.",
            )
        found[name] = round(rate)
    return found


def stored_rates(recorded: Mapping[str, int], columns: Columns) -> dict[str, int]:
    """Return the sample rates of a file or a pickle. A file or pickle with cells at several rates still opens."""
    unrecorded = {name: each for name, each in columns.items() if name not in recorded}
    with contextlib.suppress(BadSample):
        return {**rates_in_cells(unrecorded), **recorded}
    return dict(recorded)


def common_rates(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return the sample rate of each field of joined datasets. A field that has several is refused."""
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
    """Return, for the `array` of each `{array, sampling_rate}` cell, the field that has its rate."""
    arrays = (name for name in names if name.rpartition(".")[2] == "array")
    return {name: rate for name in arrays if (rate := name.removesuffix("array") + "sampling_rate") in names}
