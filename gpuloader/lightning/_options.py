"""A data module's options: which go to the dataset, which to the loader, and which are for training alone."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from typing_extensions import Unpack

from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._loader import DataLoader
from gpuloader._ops.op import is_op
from gpuloader._pipeline.options import DATASET_OPTIONS
from gpuloader._pipeline.transforming import steps_of
from gpuloader._schema import declared

_OF_DATASET = {name: each for name, each in inspect.signature(GPUDataset).parameters.items() if name != "source"}
_OF_LOADER = {
    name: each
    for name, each in inspect.signature(DataLoader).parameters.items()
    if name not in ("dataset", *DATASET_OPTIONS)
}
_ALL = _OF_DATASET | _OF_LOADER
_TRAINING_ONLY = ("shuffle", "sampler", "batch_sampler", "generator", "drop_last", "crop")
_CONFIG_TYPES = {
    "transform": Callable[[Any], Any] | list[Callable[[Any], Any]] | None,
    "crop": dict[Any, int] | None,
    "max_tokens": int | dict[Any, int] | None,
}


def _config_type(parameter: inspect.Parameter) -> Any:
    """Return the type as which `LightningCLI` is to read an option: its own if that is simple, and otherwise `Any`."""
    hint = parameter.annotation
    choices = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    is_simple = all(
        (typing.get_origin(each) or each) in (int, float, bool, str, Callable, type(None)) for each in choices
    )
    return _CONFIG_TYPES.get(parameter.name, hint if is_simple else Any)


if TYPE_CHECKING:
    SharedOption: TypeAlias = Any
else:  # `LightningCLI` makes an argument of each key.
    _types = {name: _config_type(each) for name, each in _ALL.items() if name != "fields"}
    SharedOption = Unpack[TypedDict("SharedOptions", _types, total=False)]


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked copy of `options`, with a `Field` for each field that is a plain dict, as in a config file."""
    for name in options:
        if name not in _ALL:
            raise TypeError(unknown_name("option", name, _ALL))
    fields = options.get("fields")
    if isinstance(fields, Mapping):
        fields = {key: _field(key, each) if isinstance(each, Mapping) else each for key, each in fields.items()}
    return {**options, **({} if fields is None else {"fields": declared.check_fields(fields)})}


def _field(key: Any, options: Mapping[str, Any]) -> Field:
    known = inspect.signature(Field).parameters
    for name in options:
        if name not in known:
            raise DataError(f"fields[{key!r}] has an {unknown_name('option', name, known)}")
    return Field(**options)


def for_dataset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _OF_DATASET and value is not None}


def for_loader(shared: Mapping[str, Any], split: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of one split's loader, from the `shared` options and the split's `own`."""
    if split == "train":
        options = {"shuffle": shared.get("sampler") is None and shared.get("batch_sampler") is None, **shared}
    else:
        options = {name: value for name, value in shared.items() if name not in _TRAINING_ONLY}
        steps = [step for step in steps_of(shared.get("transform")) if is_op(step) and not step._is_random]
        options["transform"] = steps or None
        if not isinstance(shared.get("bucket_by"), str | int):  # Such lengths are those of the training samples.
            options["bucket_by"] = None
    return {name: value for name, value in {**options, **own}.items() if name in _OF_LOADER}


def check_transform(options: Mapping[str, Any], split: str, own: Mapping[str, Any]) -> None:
    """Refuse to guess whether an evaluation split is to get a callable of the user's in the shared `transform`."""
    steps = [step for step in steps_of(options.get("transform")) if not is_op(step)]
    if steps and "transform" not in own:
        name = getattr(steps[0], "__name__", type(steps[0]).__name__)
        raise DataError(
            f"transform has your own {name}, which may be features that the {split} split needs too, or augmentation "
            f"that it must not get. Say what that split gets: {split}_options={{'transform': [...]}}, or "
            f"{split}_options={{'transform': None}} for nothing."
        )
