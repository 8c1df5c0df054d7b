"""`Format`: how a dataset's fields are padded, named and delivered, apart from their values."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuloader._dtypes import is_pcm, wider
from gpuloader._errors import DataError, naming
from gpuloader._field import Field, given, leader_of, overridden
from gpuloader._schema import casts, declared
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import ArrayType
from gpuloader._schema.structure import Node

_OF_STORAGE = ("storage_dtype", "home")


class Format(NamedTuple):
    """The options of a dataset, which pass from a file or another dataset to a new one."""

    structure: Node
    fields: Mapping[str, Field]
    outputs: Outputs | None

    @classmethod
    def of(cls, schema: Schema) -> "Format":
        return cls(schema.structure, schema.fields, schema.outputs)

    @classmethod
    def common(cls, schemas: Sequence[Schema], fields: declared.Fields, outputs: Outputs | None) -> "Format":
        """Return the options of joined datasets under `fields` and `outputs`, which must settle any disagreement."""
        first, merged = schemas[0], {}
        for name, override in declared.by_name(fields, first.structure).items():
            options: dict[str, list[Any]] = {}
            for field in (_with_plain_axis(each, name) for each in schemas if name in each.fields):
                for option, value in given(field).items():
                    options.setdefault(option, []).append(value)
            for option in _OF_STORAGE:  # What one dataset stores narrowly, another may need in full.
                if len(options.get(option, ())) < len(schemas) or _another(options[option]) is not None:
                    options.pop(option, None)
            for option, values in options.items():
                if (other := _another(values)) is not None and option not in given(override):
                    raise DataError(
                        f"field {name!r} has {option}={values[0]!r} in one of the joined datasets and {other!r} in "
                        f"another. Choose one, as in fields={{{name!r}: Field({option}={values[0]!r})}}."
                    )
            with naming(f"field {name!r}"):
                merged[name] = Field(**{option: values[0] for option, values in options.items()})
        chosen = [each.outputs for each in schemas if each.outputs is not None]
        if outputs is None and (other := _another(chosen)) is not None:
            raise DataError(f"the joined datasets have different outputs. Choose one, as in outputs={other!r}.")
        return cls(first.structure, merged, next(iter(chosen), None)).overridden(fields, outputs, first.types)

    def overridden(self, fields: declared.Fields, outputs: Outputs | None, types: Mapping[str, ArrayType]) -> "Format":
        """Return the format with `fields` laid over its own, option by option, and with any `outputs`.

        `types` says how the array fields are stored, since a new `dtype` may rule out the old `storage_dtype`.
        """
        merged = dict(self.fields)
        for name, override in declared.by_name(fields, self.structure).items():
            if given(override):
                with naming(f"field {name!r}"):
                    merged[name] = _merged(merged[name], override, types.get(name))
        return self._replace(fields=merged, outputs=self.outputs if outputs is None else outputs)


def renamed(schema: Schema, structure: Node) -> Schema:
    """Return a schema of tuple samples with the names that their positions have in `structure`, and no outputs."""
    names = dict(zip(schema.structure.leaf_names(), structure.leaf_names(), strict=False))
    if structure.kind != "tuple" or len(names) != len(schema.fields) or list(names) == list(names.values()):
        return schema
    fields = {
        names[name]: field
        if leader_of(field) is None
        else dataclasses.replace(field, aligned_with=names[leader_of(field)])
        for name, field in schema.fields.items()
    }
    specs = {names[name]: spec for name, spec in schema.specs.items()}
    return dataclasses.replace(schema, structure=structure, fields=fields, specs=specs, outputs=None)


def advice_to_match(schemas: Sequence[Schema]) -> str:
    """Return the call that makes these datasets alike, as far as options can."""
    wanted = {
        name: _matching(name, schemas) for name in schemas[0].specs if all(name in each.specs for each in schemas)
    }
    fields = {name: options for name, options in wanted.items() if options}
    arguments = []
    if fields:
        written = {name: ", ".join(f"{k}={v!r}" for k, v in options.items()) for name, options in fields.items()}
        arguments.append("fields={" + ", ".join(f"{name!r}: Field({text})" for name, text in written.items()) + "}")
    if any(each.outputs != schemas[0].outputs for each in schemas):
        arguments.append(f"outputs={next(each.outputs for each in schemas if each.outputs is not None)!r}")
    names = [each.fields.keys() for each in schemas]
    if odd := list({name: None for each in names for name in each if not all(name in other for other in names)}):
        return f"Leave out the fields that only some have, with data.map(dict, drop={odd})."
    if not arguments:
        return "Build them with the same fields."
    return f"Make each of them anew with GPUDataset(data, {', '.join(arguments)})."


def _matching(name: str, schemas: Sequence[Schema]) -> dict[str, Any]:
    """Return the options that make a field alike in all `schemas`. Those that are set win, as none can be unset."""
    specs, options = [each.specs[name] for each in schemas], dict[str, Any]()
    fields = [_with_plain_axis(each, name) for each in schemas]
    for option in (each.name for each in dataclasses.fields(Field)):
        values = [getattr(field, option) for field in fields]
        if option not in ("dtype", *_OF_STORAGE) and len(set(map(repr, values))) > 1:
            known = [value for value in values if value is not None]
            options[option] = max(known) if option == "pad_to" else known[0]
    if len({each.shape for each in specs}) > 1 and len({len(each.shape) for each in specs}) == 1:
        varying = [
            axis
            for axis, sizes in enumerate(zip(*(each.shape for each in specs), strict=True))
            if min(sizes) < max(sizes)
        ]
        options.setdefault("axis", varying[0])
    if len({each.pad_side for each in specs}) > 1 and not any(each.aligned_with for each in specs):
        options["pad_side"] = specs[0].pad_side
    if len({each.target for each in specs}) > 1:
        options.setdefault("device", str(specs[0].target.device or "cuda"))
    if len(dtypes := {each.dtype for each in specs}) > 1:
        options["dtype"] = functools.reduce(wider, dtypes)
    if len({each.storage_dtype for each in specs}) > 1 and any(field.storage_dtype for field in fields):
        options["storage_dtype"] = options.get("dtype", specs[0].dtype)
    return options


def _merged(old: Field, override: Field, stored: ArrayType | None) -> Field:
    is_audio = stored is not None and is_pcm(stored.storage_dtype, stored.dtype)
    suits = casts.can_store if is_audio else casts.is_narrower  # Narrow integers do not become audio.
    if old.storage_dtype and override.dtype and not suits(old.storage_dtype, override.dtype):
        old = dataclasses.replace(old, storage_dtype=None)
    return overridden(old, override)


def _with_plain_axis(schema: Schema, name: str) -> Field:
    """Return the field with its axis counted from the front, since `axis=-1` may be another dataset's `axis=1`."""
    field, spec = schema.fields[name], schema.specs.get(name)
    if spec is None or not spec.axes:
        return field
    return dataclasses.replace(field, axis=spec.axes[0] if len(spec.axes) == 1 else spec.axes)  # type: ignore[arg-type]


def _another(values: Sequence[Any]) -> Any:
    """Return the first of `values` that differs from `values[0]`, or None. NaN equals itself here."""
    return next((each for each in values if each != values[0] and repr(each) != repr(values[0])), None)
