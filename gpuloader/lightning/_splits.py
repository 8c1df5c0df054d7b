"""Building a resident dataset from what a user gives for a split, with the structure of the first split."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import Dataset

from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, naming
from gpuloader._field import given
from gpuloader._ingest.rates import common_rates, declared_rates
from gpuloader._members import describe, members
from gpuloader._pipeline.options import DATASET_OPTIONS, Options
from gpuloader._schema.format import advice_to_match
from gpuloader._schema.schema import Schema

Split: TypeAlias = str | Dataset | Path | Iterable[Any] | Callable[[], Any]  # type: ignore[type-arg]
"""What a split may be, written so that `LightningCLI` can read the type."""
_OF_LOADER = ("fields", "outputs")
"""The options of a dataset that a loader can lay over it."""


class Built(NamedTuple):
    """A split's dataset."""

    dataset: Any
    loader_options: dict[str, Any]
    """The `fields` and `outputs` that the split's loader applies, since the dataset was given ready-built."""

    def schema(self) -> Schema:
        """Return the schema of the split's batches."""
        if self.loader_options:
            info = describe(self.dataset, Options(**self.loader_options), pads=True, reformats=True, keeps_rates=True)
            if info.collation is not None and info.collation.schema is not None:
                return info.collation.schema
        return members(self.dataset)[0]._stored.schema


def build(
    name: str, split: Split, shared: Mapping[str, Any], own: Mapping[str, Any], like: Built | None, *, on_cpu: bool
) -> Built:
    """Return the split `name`.

    Args:
        shared: `GPUDataset`'s options, for every split.
        own: The options for this split alone. If any of them shapes a batch, the split may differ from `like`.
        like: The split whose structure this split gets, or None for the first split.
        on_cpu: Whether the device is by default the CPU.
    """
    source: Any = split() if callable(split) and not isinstance(split, Dataset | Iterable) else split
    if members(source):
        _refuse_structure(name, {**shared, **own} if like is None else own)
        built, options = Built(source, {}), _laid_over(shared, own)
        if like is None or own.keys() & set(_OF_LOADER) or _difference(name, built, like):
            built = Built(source, {option: options[option] for option in _OF_LOADER if option in options})
            with naming(f"the {name} split"):
                built.schema()
    else:
        make = GPUDataset.load if isinstance(source, str | os.PathLike) else GPUDataset
        options = _laid_over({"device": "cpu" if on_cpu else None, **shared, **_structure_of(like)}, own)
        try:
            built = Built(make(source, **options), {})
        except DataError as error:
            hint = f"\nTo give it a structure of its own, pass fields, names or outputs in {name}_options."
            raise DataError(f"the {name} split: {error}{'' if like is None else hint}") from None
    if like is not None:
        with naming(f"the {name} split, beside the first"):
            common_rates([declared_rates(like.dataset), declared_rates(built.dataset)])
    if like is not None and not own.keys() & set(DATASET_OPTIONS) and (difference := _difference(name, built, like)):
        raise DataError(
            f"the {name} split's batches would be unlike the first split's: {difference}. "
            + advice_to_match([like.schema(), built.schema()])
        )
    return built


def _laid_over(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    options = {**inherited, **own}
    if own.get("fields"):  # An empty dict inherits none.
        options["fields"] = {**inherited.get("fields", {}), **own["fields"]}
    return options


def _structure_of(split: Built | None) -> dict[str, Any]:
    """Return the options that give another split the structure of `split`.

    Fields with no options are left out, so that a split to predict on may lack its labels.
    """
    if split is None or not len(first := members(split.dataset)[0]):
        return {}
    schema = split.schema()
    fields = {key: field for key in first.fields if given(field := schema.fields[str(key)])}
    options = {"fields": fields, "outputs": schema.outputs, "device": schema.device}
    keys = schema.structure.keys
    if schema.structure.kind == "tuple" and keys != tuple(map(str, range(len(keys)))):
        options["names"] = keys
    return options


def _refuse_structure(name: str, options: Mapping[str, Any]) -> None:
    if unusable := [option for option in DATASET_OPTIONS if option in options and option not in _OF_LOADER]:
        raise DataError(
            f"the {name} split is already a GPUDataset, which settled its {' and '.join(unusable)} when it was "
            "built. Pass that to GPUDataset, or give the data module the source."
        )


def _difference(name: str, split: Built, like: Built) -> str | None:
    """Return how the batches of the split `name` differ from those of `like`, or None if they do not."""
    if not (len(members(split.dataset)[0]) and len(members(like.dataset)[0])):
        return None
    ours, theirs = like.schema(), split.schema()
    unlabelled = name == "predict" and theirs.fields.keys() < ours.fields.keys()
    return ours.difference_in_shared_fields(theirs) if unlabelled else ours.difference(theirs)
