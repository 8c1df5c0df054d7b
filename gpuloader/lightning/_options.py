"""A data module's options: their types, from which `LightningCLI` makes its arguments, and whom each is for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._loader import DataLoader
from gpuloader._ops.op import is_op
from gpuloader._pipeline.transforming import steps_of
from gpuloader._schema import declared


class SharedOptions(TypedDict, total=False):
    names: Any
    outputs: Any
    device: Any
    memory_limit: int | float
    progress: bool | None
    allow_random: bool
    num_workers: int
    batch_size: int | None
    shuffle: bool | None
    sampler: Any
    batch_sampler: Any
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: Any
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory_device: str
    in_order: bool
    transform: Callable[[Any], Any] | list[Callable[[Any], Any]] | None
    seed: int | None
    bucket_by: Any
    max_tokens: int | None
    num_shapes: int | None
    sort_within_batch: str | int | None
    crop: dict[Any, int] | None
    reuse_buffers: bool
    row_length: int | None


STRUCTURE = ("fields", "names", "outputs", "device")
_OF_DATASET = tuple(inspect.signature(GPUDataset).parameters)[1:]
_OF_LOADER = tuple(name for name in inspect.signature(DataLoader).parameters if name not in ("dataset", *STRUCTURE))
_TRAINING_ONLY = ("shuffle", "sampler", "batch_sampler", "generator", "drop_last", "crop")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, in which fields written as plain dicts, as in a config file, are `Field`s."""
    known = dict.fromkeys((*_OF_DATASET, *_OF_LOADER))
    for name in options:
        if name not in known:
            raise TypeError(unknown_name("option", name, known))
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


def for_loader(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _OF_LOADER}


def for_training(options: Mapping[str, Any]) -> dict[str, Any]:
    has_order = options.get("sampler") is not None or options.get("batch_sampler") is not None
    return {"shuffle": not has_order, **options}


def check_transform(options: Mapping[str, Any], split: str, own: Mapping[str, Any]) -> None:
    """Whether a callable of the user's is meant for evaluation cannot be told, and either guess would be silent."""
    steps = [step for step in steps_of(options.get("transform")) if not is_op(step)]
    if steps and "transform" not in own:
        name = getattr(steps[0], "__name__", type(steps[0]).__name__)
        raise DataError(
            f"transform has your own {name}, which may be features that the {split} split needs too, or augmentation "
            f"that it must not get. Say what that split gets: {split}_options={{'transform': [...]}}, or "
            f"{split}_options={{'transform': None}} for nothing."
        )


def for_evaluation(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that hold for any split. Random transforms, and lengths given in `bucket_by`, are for training."""
    shared = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
    if shared.get("transform") is not None:
        shared["transform"] = [
            step for step in steps_of(shared["transform"]) if is_op(step) and not step._is_random
        ] or None
    if not isinstance(shared.get("bucket_by"), str | int):
        shared.pop("bucket_by", None)
    return shared
