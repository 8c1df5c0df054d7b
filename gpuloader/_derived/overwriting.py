"""`GPUDataset.write`: from values as a batch holds them to runs of a store's columns."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Batch, Geometry, TupleBatch
from gpuloader._derived.unpadding import samples_in
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError, naming, naming_samples
from gpuloader._kernels.measuring import padded_length
from gpuloader._schema import casts, declared, leaves
from gpuloader._schema.outputs import VALUES
from gpuloader._schema.spec import Spec
from gpuloader._schema.structure import holds_arrays, join
from gpuloader._storage import writing
from gpuloader._storage.sharding import Shard, ShardedStore
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints


def write(stored: Stored, indices: Ints, values: Any) -> None:
    """Overwrite samples, in the store and its shards. All that the host can check is checked before any change."""
    store = stored.store
    store.check_usable()
    if not isinstance(values, Mapping | TupleBatch):
        raise DataError(f"write takes values by field, as in {{'label': labels}}; found {leaves.describe(values)}")
    schema, given, arrays, objects = stored.schema, {}, {}, {}
    _, from_the_end = np.unique(indices[::-1], return_index=True)
    picked = len(indices) - 1 - from_the_end  # Of equal indices, the last.
    for name, value in _by_field(stored, indices, values).items():
        with naming(f"field {name!r}"), torch.no_grad():
            if name in schema.specs:
                given[name], arrays[name] = value, _runs(stored, name, indices, picked, value)
            else:
                objects[name] = dict(zip(indices.tolist(), _objects(value, len(indices)), strict=True))
    if len(indices):
        verdict = writing.write(store, arrays, objects)
        for shard in list(store.shards.values()) if isinstance(store, ShardedStore) else ():
            if (part := _in_shard(stored, shard, indices, picked, given, objects)) is not None:
                writing.write(shard, *part, verdict)


def _by_field(stored: Stored, indices: Ints, values: Any) -> dict[str, Any]:
    """Return the values by field. A batch's keys name outputs; in any other mapping, a field's own name wins."""
    schema, is_batch, found = stored.schema, isinstance(values, Batch | TupleBatch), dict[str, Any]()
    uncropped = set()
    outputs = {each.name: each for each in schema.delivered if is_batch or each.name not in schema.fields}
    for key, value in flattened(values, schema.fields.keys() - schema.specs.keys()).items():
        output = outputs.get(key)
        if output is None or output.kind in VALUES:
            name = declared.leaf_named(key if output is None else output.field, schema.structure)
            if name in found:
                raise DataError(f"write was given field {name!r} twice, the second time as {key!r}; give it once")
            found[name] = value
            geometry = values._traits.geometry(key) if is_batch else None
            _refuse_other_formats(stored, key, name, value, geometry)
            if geometry is not None and geometry.field == name and not geometry.few_widths:
                uncropped.add(geometry.leader)
        elif output.kind == "lengths":
            _check_lengths(stored, output.field, indices, value)
            uncropped.add(output.geometry.leader)
        elif not is_batch:
            raise DataError(f"{key!r} is not stored but made for each batch, so it cannot be written; leave it out")
    for name, value in found.items():
        if name in schema.specs and (schema.specs[name].aligned_with or name) not in uncropped:
            _refuse_windows(stored, name, indices, value)
    return found


def _refuse_other_formats(stored: Stored, key: str, name: str, value: Any, geometry: Geometry | None) -> None:
    """Refuse a value that may be named or padded by a loader's own options. `geometry` is None outside a batch."""
    spec = stored.schema.specs.get(name)
    for other in stored.store.loader_schemas.values():
        namesakes = (each for each in other.delivered if each.name == key)
        if geometry is not None and any(each.field != name or each.kind not in VALUES for each in namesakes):
            raise DataError(
                f"{key!r} is field {name!r} in this dataset's batches, but not in those of a loader with outputs of "
                "its own. Give write a plain dict, keyed by the fields' own names."
            )
        if spec is None or isinstance(value, list | tuple):
            continue
        own, theirs = ((each.pad_side == "left", each.batch_axis) for each in (spec, other.specs[name]))
        is_own = geometry is not None and geometry.field == name and (geometry.left, geometry.batch_axis) == own
        if own != theirs and not is_own:
            raise DataError(
                f"a loader gives field {name!r} another pad_side, batch_first or layout than the dataset does, so "
                "write cannot tell where the samples lie in a tensor. Give them as a list, without padding."
            )


def _refuse_windows(stored: Stored, name: str, indices: Ints, value: Any) -> None:
    """Refuse a tensor that has the shape of a loader's crop. Its padding may be wide enough to pass for samples."""
    spec = stored.schema.specs[name]
    if not stored.store.crops or len(spec.axes) != 1 or spec.packed or getattr(value, "ndim", 0) != len(spec.shape) + 1:
        return
    width = value.shape[1 + spec.axes[0] if spec.batch_first else 0]
    schemas = stored.schema, *stored.store.loader_schemas.values()
    for schema, (leader, window) in itertools.product(schemas, stored.store.crops):
        if leader != (schema.specs[name].aligned_with or name):
            continue
        longest = stored.store.column(leader).lengths_at(indices).max(initial=0, keepdims=True)
        padding = schema.specs[leader]
        cropped = padded_length(longest, window, padding.pad_to, padding.pad_to_multiple) * schema.specs[name].rate
        if window < longest and width == cropped:
            raise DataError(
                f"field {name!r} has the shape that a loader's crop to {window} steps gives it, and a window cannot be "
                "written over a whole sample. If these are whole samples, give them as a list, without padding."
            )


def _in_shard(
    stored: Stored, shard: Shard, indices: Ints, picked: Ints, given: Mapping[str, Any], objects: Mapping[str, Any]
) -> tuple[dict[str, writing.Runs], dict[str, Any]] | None:
    """Return the arrays and objects for those of a write's samples that are in `shard`, or None if none are."""
    places = shard.indices.searchsorted(indices).clip(max=shard.count - 1)
    if not len(picked := picked[shard.indices[places[picked]] == indices[picked]]):
        return None
    arrays = {}
    for name, value in given.items():
        with torch.no_grad():
            runs = _runs(stored, name, indices, picked, value)
        here = shard.column(name).starts_at(shard.indices.searchsorted(runs.samples))
        arrays[name] = runs._replace(starts=runs.starts - stored.store.column(name).starts_at(runs.samples) + here)
    moved = dict(zip(indices[picked].tolist(), places[picked].tolist(), strict=True))
    return arrays, {name: {moved[at]: each[at] for at in moved} for name, each in objects.items()}


def flattened(values: Any, whole: Any = (), prefix: str = "") -> dict[Any, Any]:
    """Return the values of nested mappings and batches by dotted name. Those named in `whole` are not opened."""
    found: dict[Any, Any] = {}
    for key, value in values._items() if isinstance(values, Batch | TupleBatch) else values.items():
        name = join(prefix, key) if prefix else key
        opens = isinstance(value, Mapping | TupleBatch) and name not in whole
        found |= flattened(value, whole, str(name)) if opens else {name: value}
    return found


def _check_lengths(stored: Stored, name: str, indices: Ints, given: Any) -> None:
    if not np.array_equal(_as_tensor(given).cpu().numpy(), _kept(stored, name, indices)[0]):
        raise DataError(
            f"write cannot change the lengths of field {name!r}, so it takes no cropped batch. "
            "Make a new dataset with map."
        )


def _objects(value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or len(value) != count or holds_arrays(value):
        raise DataError(f"it holds objects, so give a list of {count} of them; found {leaves.describe(value)}")
    return list(value)


def _runs(stored: Stored, name: str, indices: Ints, picked: Ints, value: Any) -> writing.Runs:
    """Check one field's `value`, and return the runs to write for the samples at the places `picked` in it."""
    spec, column, chosen = stored.schema.specs[name], stored.store.column(name), indices[picked]
    unit = abs(math.prod(spec.shape))
    if not spec.axes:
        if isinstance(value, list | tuple) and any(isinstance(each, np.ndarray | torch.Tensor) for each in value):
            samples = _samples(value, len(indices))
            _check_shapes(spec, samples, np.empty((len(samples), 0), np.int64), indices)
            tensor = _joined(samples, spec, indices).view(len(samples), *spec.shape)
        else:
            tensor = _as_tensor(list(value) if isinstance(value, tuple) else value)
        if tensor.shape != (len(indices), *spec.shape):
            raise DataError(f"expected shape {[len(indices), *spec.shape]}; found {list(tensor.shape)}")
        # One element is contiguous at any stride, but can be seen as narrower bits only at a stride of 1.
        flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
        bits = as_bits(flat).view(len(tensor), -1 if tensor.numel() else 0)
        flat = bits.index_select(0, _runtime.send(picked, tensor.device)).view(-1).view(tensor.dtype)
        return writing.Runs(flat, chosen * unit, np.full_like(chosen, unit), chosen)

    if isinstance(value, list | tuple):
        samples, sizes = _samples(value, len(indices)), column.lengths_at(indices)
    else:
        sizes, spans = _kept(stored, name, indices)
        batch_axis, spans_if_left = spec.batch_axis, spans if spec.pad_side == "left" else None
        samples = samples_in(_as_tensor(value), spec.axes, sizes, batch_axis=batch_axis, spans=spans_if_left)
    _check_shapes(spec, samples, sizes, indices)
    flat = _joined([samples[at] for at in picked.tolist()], spec, chosen)
    starts, extents = column.starts_at(chosen), column.elements_at(chosen)
    planes = math.prod(spec.fixed_axes[0])
    if spec.rate == 1 or not planes:
        return writing.Runs(flat, starts, extents, chosen)
    # A batch may lack an aligned field's last few steps, in each plane. Those stay as they are.
    starts = (starts[:, None] + np.arange(planes) * (extents // planes)[:, None]).reshape(-1)
    return writing.Runs(flat, starts, (sizes[picked] * (unit // planes)).repeat(planes), chosen.repeat(planes))


def _samples(values: Sequence[Any], count: int) -> list[torch.Tensor]:
    if len(values) != count:
        raise DataError(f"expected {count} samples, one for each index; found {len(values)}")
    return list(map(_as_tensor, values))


def _joined(samples: Sequence[torch.Tensor], spec: Spec, indices: Ints) -> torch.Tensor:
    """Join samples end to end. Unlike `torch.cat`, never round integers to give unlike samples a common dtype."""
    filled = [(index, each.reshape(-1)) for index, each in zip(indices.tolist(), samples, strict=True) if each.numel()]
    if len({(each.dtype, each.device) for _, each in filled}) > 1:
        if not all(each.is_cpu for _, each in filled):
            raise DataError("its samples differ in dtype or device. Give them all the same.")
        with naming_samples(lambda index: None):
            return torch.cat([_cast(each, spec.dtype, index) for index, each in filled])
    return torch.cat([each for _, each in filled]) if filled else torch.empty(0, dtype=spec.dtype, device="cpu")


def _cast(values: torch.Tensor, dtype: torch.dtype, index: int) -> torch.Tensor:
    return casts.cast(values, dtype, option="dtype", sample_at=lambda position: index)


def _kept(stored: Stored, name: str, indices: Ints) -> tuple[Ints, Ints]:
    """Return the samples' lengths in a batch, and the room that they take there."""
    spec, sizes = stored.schema.specs[name], stored.store.column(name).lengths_at(indices)
    spans = (
        sizes if spec.aligned_with is None else stored.store.column(spec.aligned_with).lengths_at(indices) * spec.rate
    )
    return np.minimum(sizes, spans), spans


def _check_shapes(spec: Spec, samples: Sequence[torch.Tensor], sizes: Ints, indices: Ints) -> None:
    shapes = np.tile(np.array(spec.shape), (len(samples), 1))
    shapes[:, spec.axes] = sizes.reshape(len(samples), len(spec.axes))
    for sample, shape, index in zip(samples, shapes.tolist(), indices.tolist(), strict=True):
        if list(sample.shape) != shape and (sample.shape != (0,) or math.prod(shape)):
            raise DataError(
                f"sample {index} has shape {shape}, but the value for it has {list(sample.shape)}. "
                "A write never changes a shape or a length; map does."
            )


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if (found := leaves.as_array(value)) is None:
        raise DataError(f"it holds numbers; found {leaves.describe(value)}")
    return torch.from_numpy(found.bits.copy()).view(found.dtype)
