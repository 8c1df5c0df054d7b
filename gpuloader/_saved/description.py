"""The JSON that says what a file's tensors mean. The reader checks every value, as the file may be damaged."""

import dataclasses
import itertools
import json
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from gpuloader._errors import DataError, naming
from gpuloader._field import Field, given, leader_of
from gpuloader._saved.container import damaged, dtype_name, dtype_named, parse
from gpuloader._schema import casts
from gpuloader._schema.spec import RAGGED, ArrayType
from gpuloader._schema.structure import BARE_NAME, MAX_DEPTH, Node, join

_T = TypeVar("_T")
_CONTAINERS = {"dict": dict, "tuple": tuple, "list": list}
_OPTIONS = frozenset(option.name for option in dataclasses.fields(Field))

# Far above real use, so that a damaged or foreign file is refused before it costs time or memory.
MAX_NAME_CHARACTERS = 1024
MAX_PARTS = 99_999
_MAX_NAMES = 4096
"""The most fields and containers that samples may have, and also the most outputs."""
_MAX_AXES = 32
_MAX_RATE = 2**20
"""The largest `Field.rate`, by which lengths are multiplied in int64."""


class Part(NamedTuple):
    """What a file that holds one part of a source knows of the whole."""

    number: int
    parts: int
    source: Mapping[str, Any]
    """Facts of the whole source, on which all its parts agree."""
    guessed: Mapping[str, list[str]]
    """For each array field, what the samples of other parts may overturn."""


class Description(NamedTuple):
    samples: int
    structure: Node
    fields: Mapping[str, Field]
    arrays: Mapping[str, ArrayType]
    """Each array field's type. The other fields hold objects."""
    outputs: tuple[str, ...] | dict[str, str] | None
    part: Part | None = None
    sample_rates: Mapping[str, int] = types.MappingProxyType({})


def encode(description: Description) -> str:
    fields = {}
    for name, field in description.fields.items():
        with naming(f"field {name!r}"):
            fields[name] = _encode_array(description.arrays.get(name))
            fields[name]["options"] = {option: _encode_option(option, each) for option, each in given(field).items()}
    structure = _encode_node(description.structure)
    record = {"samples": description.samples, "structure": structure, "fields": fields, "outputs": description.outputs}
    if description.sample_rates:
        record["sample_rates"] = dict(description.sample_rates)
    if description.part is not None:
        record["part"] = description.part._asdict()
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def _encode_node(node: Node) -> dict[str, Any] | None:
    if node.kind == "leaf":
        return None
    for key in node.keys:
        if type(key) not in (str, int) or any("\ud800" <= character <= "\udfff" for character in str(key)):
            raise DataError(f"the samples have the key {key!r}, which cannot be saved. Use text or an int.")
    kind = "dict" if node.kind == "mapping" else "list" if node.container is list else "tuple"
    return {"type": kind, "keys": node.keys, "children": [_encode_node(child) for child in node.children]}


def _encode_array(array: ArrayType | None) -> dict[str, Any]:
    if array is None:
        return {"type": "objects"}
    dtype, storage_dtype, shape = array
    return {"type": "array", "dtype": dtype_name(dtype), "storage_dtype": dtype_name(storage_dtype), "shape": shape}


def _encode_option(option: str, value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, complex):
        return [_encode_option(option, value.real), _encode_option(option, value.imag)]
    if isinstance(value, torch.device) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def decode(text: str, largest: int) -> Description:
    """Parse and check a description. No count or size in it may exceed `largest`."""
    record = parse(text, "its description")
    samples = _item(record, "samples", int)
    if not 0 <= samples <= largest:
        raise damaged(f"it claims {samples} samples")
    structure = _decode_node("", record.get("structure"), 0, itertools.count(1))
    entries = _item(record, "fields", dict)
    names = list(structure.leaf_names())
    if sorted(entries) != sorted(names) or (entries and not samples):
        raise damaged("its fields are not those of its samples")
    fields, arrays = {}, {}
    for name in names:
        entry = entries[name]
        with naming(f"field {name!r}"):
            fields[name] = _decode_field(_item(entry, "options", dict))
            if leader_of(fields[name]) not in (None, *entries):
                raise damaged("it is aligned with a field that is not there")
            if _item(entry, "type", str) != "objects":
                arrays[name] = _decode_array(entry, largest)
    rates = _item(record, "sample_rates", dict) if "sample_rates" in record else {}
    if not all(type(rate) is int and rate > 0 for rate in rates.values()):
        raise damaged("its sample rates are not valid")
    return Description(samples, structure, fields, arrays, _decode_outputs(record), _decode_part(record), rates)


def _decode_part(record: dict[str, Any]) -> Part | None:
    if (entry := record.get("part")) is None:
        return None
    part = Part(*(_item(entry, key, kind) for key, kind in zip(Part._fields, (int, int, dict, dict), strict=True)))
    if not 0 <= part.number < part.parts <= MAX_PARTS or not all(type(each) is list for each in part.guessed.values()):
        raise damaged("what it says of being a part is not valid")
    return part


def _decode_node(name: str, record: Any, depth: int, numbers: Iterator[int]) -> Node:
    if depth > MAX_DEPTH:
        raise DataError(f"its samples are nested more than {MAX_DEPTH} deep. Flatten them.")
    if next(numbers) > _MAX_NAMES:
        raise DataError(f"its samples have more than {_MAX_NAMES:,} fields and containers. Stack some into arrays.")
    if len(name) > MAX_NAME_CHARACTERS:
        raise DataError(f"the name {name[:40]!r}... has more than {MAX_NAME_CHARACTERS:,} characters. Shorten it.")
    if record is None:
        return Node(name if depth else BARE_NAME)
    kind, keys, children = _item(record, "type", str), _item(record, "keys", list), _item(record, "children", list)
    allowed = (str, int) if kind == "dict" else (str,)
    well_named = all(type(key) in allowed for key in keys) and len(set(keys)) == len(keys) == len(children)
    if kind not in _CONTAINERS or not well_named:
        raise damaged("its structure is not valid")
    nodes = [
        _decode_node(join(name, key), child, depth + 1, numbers) for key, child in zip(keys, children, strict=True)
    ]
    return Node(name, "mapping" if kind == "dict" else "tuple", tuple(keys), tuple(nodes), _CONTAINERS[kind])


def _decode_array(entry: dict[str, Any], largest: int) -> ArrayType:
    if entry["type"] != "array":
        raise damaged("it holds neither arrays nor objects")
    dtype, storage_dtype = dtype_named(entry.get("dtype")), dtype_named(entry.get("storage_dtype"))
    if not casts.can_store(storage_dtype, dtype):
        raise damaged(f"{dtype} cannot be stored as {storage_dtype}")
    shape = _item(entry, "shape", list)
    if len(shape) > _MAX_AXES:
        raise DataError(f"its samples have {len(shape)} axes; the limit is {_MAX_AXES}. Merge some.")
    if not all(type(size) is int and size >= RAGGED for size in shape) or shape.count(RAGGED) > 2:
        raise damaged("its shape is not valid")
    if math.prod(size for size in shape if size > 0) > largest:
        raise damaged("its shape is larger than the file")
    return ArrayType(dtype, storage_dtype, tuple(shape))


def _decode_field(record: dict[str, Any]) -> Field:
    if unknown := record.keys() - _OPTIONS:
        raise DataError(f"it has the option {min(unknown)[:40]!r}, which this gpuloader lacks. Upgrade gpuloader.")
    try:
        field = Field(**{option: _decode_option(option, value) for option, value in record.items()})
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(f"its options are not valid ({str(error)[:200]})") from None
    if (field.rate or 0) > _MAX_RATE:
        raise DataError(f"its rate is over the limit of {_MAX_RATE:,}. Lower it.")
    return field


def _decode_option(option: str, value: Any) -> Any:
    if option in ("dtype", "storage_dtype"):
        return dtype_named(value)
    if option == "pad_value" and isinstance(value, list):
        real, imaginary = map(float, value)
        return complex(real, imaginary)
    return float(value) if option == "pad_value" and isinstance(value, str) else value


def _decode_outputs(record: dict[str, Any]) -> tuple[str, ...] | dict[str, str] | None:
    if record.get("outputs") is None:
        return None
    outputs = record["outputs"]
    names = list(outputs.values()) if isinstance(outputs, dict) else _item(record, "outputs", list)
    if len(names) > _MAX_NAMES or not all(isinstance(name, str) for name in names):
        raise damaged(f"its outputs are not a list of at most {_MAX_NAMES:,} names")
    return outputs if isinstance(outputs, dict) else tuple(outputs)


def _item(record: Any, key: str, kind: type[_T]) -> _T:
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise damaged(f"{key!r} is missing from its description, or is no {kind.__name__}")
    return value
