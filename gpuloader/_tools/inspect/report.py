"""Everything that `inspect` reports, as plain values. `--json` prints exactly this."""

import dataclasses
from collections.abc import Callable, Mapping

from gpuloader import _runtime
from gpuloader._dtypes import short_name
from gpuloader._field import Field, given
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT
from gpuloader._tools.inspect import findings, lengths
from gpuloader._tools.inspect.census import Census


@dataclasses.dataclass
class FieldReport:
    """All but the name are None for a field of objects."""

    name: str
    dtype: str | None = None
    storage_dtype: str | None = None
    smallest_shape: list[int] | None = None
    largest_shape: list[int] | None = None
    ragged_axes: list[int] | None = None
    nbytes: int | None = None
    lengths: "lengths.Lengths | None" = None
    """For one ragged axis."""


@dataclasses.dataclass
class Suspect:
    index: int
    file: str | None


@dataclasses.dataclass
class Suspects:
    field: str
    problem: str
    advice: str
    blocking: bool
    samples: list[Suspect]


@dataclasses.dataclass
class Fit:
    nbytes: int
    device: str | None = None
    allowance: int | None = None
    """What the default `memory_limit` grants there."""
    fits: bool | None = None


@dataclasses.dataclass
class Report:
    path: str
    samples: int
    batch_size: int
    fields: list[FieldReport]
    memory: Fit
    suspects: list[Suspects]
    code: str


Opening = Callable[[Mapping[str, Field]], str]
"""From `fields` to an expression that makes the dataset."""


def build(path: str, census: Census, batch_size: int, opening: Opening) -> Report:
    found = {name: findings.of(tally) for name, tally in census.tallies.items()}
    arrays = {name: each for name, each in found.items() if each is not None}
    suspects = [
        Suspects(name, *problem, [_suspect(name, index, census) for index in indices])
        for name, each in arrays.items()
        for problem, indices in each.suspects.items()
    ]
    for name, each in arrays.items():
        if each.axes and f"{name}_lengths" in found and census.tallies[name].axes is None:  # Else settled when saved.
            each.field = dataclasses.replace(each.field, lengths=False)
    fields = [FieldReport(name) if each is None else _field(name, each, batch_size) for name, each in found.items()]
    fit = _fit(sum(each.nbytes for each in arrays.values()))
    return Report(path, census.samples, batch_size, fields, fit, suspects, _code(arrays, batch_size, opening))


def _suspect(name: str, index: int, census: Census) -> Suspect:
    label = census.file_of(name, index)
    return Suspect(index, None if label is None else str(label))


def _field(name: str, found: findings.Findings, batch_size: int) -> FieldReport:
    shapes, axes = found.shapes, found.axes
    return FieldReport(
        name,
        short_name(found.dtype),
        short_name(found.storage_dtype),
        shapes.min(axis=0).tolist(),
        shapes.max(axis=0).tolist(),
        list(axes),
        found.nbytes,
        lengths.summarise(shapes[:, axes[0]], batch_size) if len(axes) == 1 else None,
    )


def _fit(nbytes: int) -> Fit:
    if _runtime.accelerator() is None:
        return Fit(nbytes)
    device = _runtime.concrete(None)
    if (total := _runtime.total_memory(device)) is None:
        return Fit(nbytes, _runtime.device_name(device))
    allowance = int(total * DEFAULT_MEMORY_LIMIT)
    return Fit(nbytes, _runtime.device_name(device), allowance, nbytes <= allowance)


def _code(arrays: Mapping[str, findings.Findings], batch_size: int, opening: Opening) -> str:
    fields = {name: each.field for name, each in arrays.items() if given(each.field)}
    dataset = opening(fields)
    sequences = [name for name, each in arrays.items() if len(each.axes) == 1]
    by_length = f", bucket_by={max(sequences, key=lambda name: arrays[name].nbytes)!r}" if sequences else ""
    lines = ["import torch"] if any(field.dtype for field in fields.values()) else []
    lines.append(f"from gpuloader import DataLoader, {'Field, ' if fields else ''}GPUDataset")
    if dataset.startswith("GPUDataset(read("):
        lines.append("from gpuloader.sources import read")
    lines += ["", f"data = {dataset}", f"loader = DataLoader(data, batch_size={batch_size}, shuffle=True{by_length})"]
    return "\n".join(lines)
