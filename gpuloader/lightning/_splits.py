"""Building a resident dataset from what a user gives for a split, with the structure of the first split."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, naming
from gpuloader._field import given
from gpuloader._ingest.rates import common_rates, declared_rates
from gpuloader._members import members
from gpuloader._pipeline.options import DATASET_OPTIONS
from gpuloader._schema.format import advice_to_match

Split: TypeAlias = str | Dataset | Path | Iterable[Any] | Callable[[], Any]  # type: ignore[type-arg]
"""What a split may be, written so that `LightningCLI` can read the type."""


def build(
    name: str, split: Split, shared: Mapping[str, Any], own: Mapping[str, Any], like: Any, *, on_cpu: bool
) -> Any:
    """Return the dataset of the split `name`.

    Args:
        shared: `GPUDataset`'s options, for every split.
        own: The options for this split alone. If any of them shapes a batch, the split may differ from `like`.
        like: The dataset whose structure this split gets, or None for the first split.
        on_cpu: Whether the device is by default the CPU.
    """
    source: Any = split() if callable(split) and not isinstance(split, Dataset | Iterable) else split
    if members(source):
        dataset = source
        _refuse_structure(name, {**shared, **own} if like is None else own)
    else:
        make = GPUDataset.load if isinstance(source, str | os.PathLike) else GPUDataset
        inherited = {"device": "cpu" if on_cpu else None, **shared, **_structure_of(like)}
        options = {**inherited, **own}
        if own.get("fields"):  # An empty dict inherits none.
            options["fields"] = {**inherited.get("fields", {}), **own["fields"]}
        try:
            dataset = make(source, **options)
        except DataError as error:
            hint = f"\nTo give it a structure of its own, pass fields, names or outputs in {name}_options."
            raise DataError(f"the {name} split: {error}{'' if like is None else hint}") from None
    if like is not None:
        with naming(f"the {name} split, beside the first"):
            common_rates([declared_rates(like), declared_rates(dataset)])
    if like is not None and not own.keys() & set(DATASET_OPTIONS):
        _check_alike(name, members(dataset)[0], members(like)[0])
    return dataset


def _structure_of(dataset: Dataset[Any] | None) -> dict[str, Any]:
    """Return the options that give another split the structure of `dataset`.

    Fields with no options are left out, so that a split to predict on may lack its labels.
    """
    if dataset is None or not len(first := members(dataset)[0]):
        return {}
    schema = first._stored.schema
    fields = {key: field for key, field in first.fields.items() if given(field)}
    options = {"fields": fields, "outputs": schema.outputs, "device": schema.device}
    keys = schema.structure.keys
    if schema.structure.kind == "tuple" and keys != tuple(map(str, range(len(keys)))):
        options["names"] = keys
    return options


def _refuse_structure(name: str, options: Mapping[str, Any]) -> None:
    if unusable := [option for option in DATASET_OPTIONS if option in options]:
        raise DataError(
            f"the {name} split is already a GPUDataset, which settled its {' and '.join(unusable)} when it was "
            "built. Pass that to GPUDataset, or give the data module the source."
        )


def _check_alike(name: str, dataset: GPUDataset, like: GPUDataset) -> None:
    ours, theirs = like._stored.schema, dataset._stored.schema
    unlabelled = name == "predict" and theirs.fields.keys() < ours.fields.keys()
    difference = ours.difference_in_shared_fields(theirs) if unlabelled else ours.difference(theirs)
    if len(dataset) and len(like) and difference:
        raise DataError(
            f"the {name} split's batches would be unlike the first split's: {difference}. "
            + advice_to_match([ours, theirs])
        )
