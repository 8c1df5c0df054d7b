"""`Field`: the options of one field, checked as far as they can be without seeing the data."""

import contextlib
import dataclasses
import numbers
from typing import Any, Literal

import numpy as np
import torch

from gpuloader import _dtypes, _runtime
from gpuloader._errors import DataError
from gpuloader._types import DeviceLike

MAX_STEPS = 2**31
"""The largest length that an option may give. Such lengths are multiplied in int64."""
PADDING = ("pad_value", "pad_to", "pad_to_multiple", "pad_side", "batch_first", "mask", "layout")
"""The options that say how a sequence is padded."""
_YIELDING = ("pad_value", "pad_to", "pad_to_multiple", "pad_side", "batch_first", "mask", "lengths_device", "rate")
"""Options that give way when an override rules them out. It could not unset them, as None means "as before"."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Field:
    """How one field is stored and delivered. An option that is left as None takes the default given here.

    Every option from `axis` on makes the field a sequence, even if all its samples are equally long.

        GPUDataset(samples, {"mel": Field(axis=1, pad_to_multiple=8, mask=True)})

    Args:
        device: Where batches deliver the field; by default, the dataset's device. With an explicit `"cpu"` the field
            is held: it stays on the CPU when a framework moves the batch.
        dtype: The dtype that batches have; by default, the source's.
        storage_dtype: A narrower float or integer dtype to store the field in. A value that overflows is an error.
            `torch.int16` stores floats from -1 to 1 as 16-bit audio.
        home: Where the field is stored: `"device"`; `"pinned"`, in page-locked host memory that the GPU reads
            directly; `"host"`; or by default `"auto"`, the device if the field fits and else the host.
        axis: The ragged axis of one sample, or a tuple of two; by default, the axis on which the samples differ.
        pad_value: The value that padding holds; by default 0, or -100 for integers named `labels`.
        pad_to_multiple: Round each batch's padded length up to a multiple of this number.
        pad_to: Pad every batch to exactly this length. A longer sample is an error.
        pad_side: The side on which samples are padded: `"right"`, the default, or `"left"`.
        batch_first: Whether batches are `[B, T, ...]`, the default, or `[T, B, ...]`.
        aligned_with: Another field, whose padded length, side and crop this field takes. False says that this field is
            independent, even of a field that is just as long in every sample.
        rate: The number of this field's steps for each step of the field in `aligned_with`; by default 1.
        lengths: Whether batches get `<name>_lengths`, int64 `[B]`; or another name for that output. On by default,
            except for aligned fields.
        lengths_device: Where batches deliver the lengths, or `"same"` for the field's device. By default they are
            held on the CPU.
        mask: Whether batches get `<name>_mask`, bool `[B, T]` and true on real steps; or another name for that output.
            Off by default.
        layout: `"padded"`, the default, or `"packed"`: the samples end to end along the ragged axis, with
            `<name>_cu_seqlens`, int32 `[B + 1]` on the field's device, and `<name>_max_length`, an int.
    """

    __module__ = "gpuloader"

    device: DeviceLike | None = None
    dtype: torch.dtype | None = None
    storage_dtype: torch.dtype | None = None
    home: Literal["auto", "device", "pinned", "host"] | None = None
    axis: int | tuple[int, int] | None = None
    pad_value: complex | None = None
    pad_to_multiple: int | None = None
    pad_to: int | None = None
    pad_side: Literal["right", "left"] | None = None
    batch_first: bool | None = None
    aligned_with: str | int | Literal[False] | None = None
    rate: int | None = None
    lengths: bool | str | None = None
    lengths_device: DeviceLike | None = None
    mask: bool | str | None = None
    layout: Literal["padded", "packed"] | None = None

    def __post_init__(self) -> None:
        for option, value in given(self).items():
            normalise, expected = _OPTIONS[option]
            normal = normalise(value)
            if normal is None:
                raise DataError(f"Field({option}={value!r}): {option} must be {expected}")
            object.__setattr__(self, option, normal)
        _check_combination(self)

    def __repr__(self) -> str:
        return f"Field({', '.join(f'{option}={value!r}' for option, value in given(self).items())})"


def given(field: Field) -> dict[str, Any]:
    """Return the options of `field` that were set."""
    return {option: value for option, value in vars(field).items() if value is not None}


def leader_of(field: Field) -> Any:
    """Return the name or position of the field that `field` is aligned with, or None."""
    return None if field.aligned_with is False else field.aligned_with


def overridden(field: Field, override: Field) -> Field:
    """Return `field` with the options that `override` sets."""
    kept = {option: value for option, value in given(field).items() if option not in given(override)}
    merged = dataclasses.replace(override, **{option: kept[option] for option in kept if option not in _YIELDING})
    for option in (option for option in _YIELDING if option in kept):
        with contextlib.suppress(DataError):
            merged = dataclasses.replace(merged, **{option: kept[option]})
    return merged


def array_options(field: Field) -> list[str]:
    """Return the options of `field` that only an array can have. Objects are on the CPU, so may name that device."""
    return [option for option in given(field) if not (option == "device" and is_held(field))]


def is_held(field: Field) -> bool:
    return field.device is not None and _runtime.parse_device(field.device) == _runtime.CPU


def is_integral(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def declares_sequence(field: Field) -> bool:
    return any(option not in ("device", "dtype", "storage_dtype", "home") for option in given(field))


# Each of these returns the value in its plain form, or None if it is not valid.


def _device(value: Any) -> Any:
    _runtime.parse_device(value)
    return value


def _dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, str):
        value = getattr(torch, value.removeprefix("torch."), None)
    elif isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = _dtypes.from_numpy(np.dtype(value))
    return value if isinstance(value, torch.dtype) else None


def _integer(value: Any) -> int | None:
    return int(value) if is_integral(value) else None


def _positive(value: Any) -> int | None:
    return int(value) if _integer(value) is not None and 0 < int(value) <= MAX_STEPS else None


def _axis(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return _integer(value)
    axes = tuple(map(_integer, value))
    return axes if len(axes) == 2 and None not in axes else None


def _number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    return value if isinstance(value, int | float | complex) else None


def _leader(value: Any) -> Any:
    return value if isinstance(value, str) or value is False else _integer(value)


def _switch_or_name(value: Any) -> Any:
    return value if isinstance(value, bool | str) and value != "" else None


def _one_of(*choices: str) -> tuple[Any, str]:
    return (lambda value: value if value in choices else None), " or ".join(map(repr, choices))


_OPTIONS: dict[str, tuple[Any, str]] = {
    "device": (_device, "a device"),
    "dtype": (_dtype, "a dtype such as torch.float32"),
    "storage_dtype": (_dtype, "a dtype such as torch.float16"),
    "axis": (_axis, "an integer, or a tuple of two"),
    "pad_value": (_number, "a number"),
    "pad_to_multiple": (_positive, "a positive integer, at most 2**31"),
    "pad_to": (_positive, "a positive integer, at most 2**31"),
    "pad_side": _one_of("right", "left"),
    "home": _one_of("auto", "device", "pinned", "host"),
    "layout": _one_of("padded", "packed"),
    "batch_first": (lambda value: value if isinstance(value, bool) else None, "True or False"),
    "aligned_with": (_leader, "a field's name, or False"),
    "rate": (_positive, "a positive integer, at most 2**31; align the finer field with the coarser one"),
    "lengths": (_switch_or_name, "True, False or a name"),
    "lengths_device": (lambda value: value if value == "same" else _device(value), "a device or 'same'"),
    "mask": (_switch_or_name, "True, False or a name"),
}


def _check_combination(field: Field) -> None:
    aligned, two_axes = leader_of(field) is not None, isinstance(field.axis, tuple)
    padding = (field.pad_value, field.pad_to, field.pad_to_multiple, field.pad_side, field.batch_first)
    conflicts = {
        "a packed field has no padding and no batch axis, so drop the options for those": (
            field.layout == "packed" and (field.mask or any(option is not None for option in padding))
        ),
        "pad_to already fixes the padded length, so drop pad_to_multiple": (field.pad_to and field.pad_to_multiple),
        "an aligned field takes its padded length and side from the other field, so set them there": (
            aligned and (field.pad_to or field.pad_to_multiple or field.pad_side)
        ),
        "rate counts steps of another field, so name that field in aligned_with": field.rate and not aligned,
        "there are no lengths to place, so drop lengths_device": (
            field.lengths is False and field.lengths_device is not None
        ),
        "a mask, batch_first=False, layout='packed' and aligned_with each need a single ragged axis": (
            two_axes and (field.mask or field.batch_first is False or field.layout == "packed" or aligned)
        ),
    }
    for problem, found in conflicts.items():
        if found:
            raise DataError(f"{field!r}: {problem}")
