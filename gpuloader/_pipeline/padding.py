"""Padding samples that are not in a store: streamed samples, and any list given to a dataset's `collate`."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from gpuloader import _runtime
from gpuloader._dtypes import wider
from gpuloader._errors import BadSample, DataError, naming_samples
from gpuloader._field import Field, given, is_held
from gpuloader._gather.program import BatchInfo, GatherProgram
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import UNSHAPED
from gpuloader._ingest.checks import check_lengths, schema_of
from gpuloader._ingest.rates import cells, rates_in_cells
from gpuloader._ingest.table import label_in
from gpuloader._pipeline.leading_crops import cropped_fields
from gpuloader._pipeline.twin_checks import TwinWatch
from gpuloader._pipeline.unpadded import UnpaddedBatch, columns_of, is_blank
from gpuloader._schema import declared, structure
from gpuloader._schema.outputs import Outputs, with_methods
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED, ArrayType, ragged_axes
from gpuloader._storage.column import Column
from gpuloader._types import Ints


class PaddingCollator:
    """Pads lists of samples. `prepare` may run in a worker, and `finish` runs where the batch is used.

    A stream's first batch sets the structure, dtypes and shapes that all later batches must have. A collator made by
    `like` takes them from a dataset's schema.
    """

    batches_made = 0
    """The batches padded by any collator or `GPUDataset.batch`. It tells whether a user's `collate_fn` called ours."""

    def __init__(
        self,
        fields: declared.Fields,
        names: Sequence[str] | None,
        outputs: Outputs | None,
        device: torch.device | None,
    ) -> None:
        self.fields, self.outputs, self.device, self._names = fields, outputs, device, names
        self._like: Schema | None = None
        self._sample_rates: Mapping[str, int] = {}
        # What samples must look like, and the fields whose first batch had only None or only empty lists.
        self._structure: structure.Node | None = None
        self._types: dict[str, ArrayType | None] = {}
        self._began_with_none = False
        self._none_at_first: set[str] = set()
        self._blank_at_first: set[str] = set()
        # What `prepare` worked out for the latest batch.
        self._named: tuple[structure.Node | None, int, dict[str, Field]] = (None, 0, {})
        self._sequences: set[str] = set()
        self._staying: frozenset[str] = frozenset()
        # What `finish` worked out for the latest batch.
        self._latest: tuple[structure.Node, dict[str, ArrayType | None], Schema] | None = None
        self._has_cells = False
        self._watch: TwinWatch | None = None
        self._program: GatherProgram | None = None
        self._read_in_place: set[str] = set()

    @classmethod
    def like(cls, schema: Schema) -> "PaddingCollator":
        """Return a collator for a dataset's own samples, which a subclass or a `collate_fn` may have changed."""
        fields = {name: dataclasses.replace(each, storage_dtype=None) for name, each in schema.fields.items()}
        collator = cls(fields, None, schema.outputs, schema.device)
        collator._like, collator._structure = schema, _portable(schema.structure)
        types = {name: each._replace(storage_dtype=each.dtype) for name, each in schema.types.items()}
        collator._types = {name: types.get(name) for name in fields}
        return collator

    def at_rates(self, sample_rates: Mapping[str, int]) -> "PaddingCollator":
        """Return a copy of the collator, for samples whose dataset declares these rates."""
        collator = copy.copy(self)
        collator._sample_rates, collator._latest = sample_rates, None
        return collator

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_program": None}

    def prepare(self, samples: Sequence[Any]) -> UnpaddedBatch:
        """Return the samples as columns. A bad sample is noted there, for `finish` to report with its index."""
        if not len(samples):
            raise DataError("there are no samples to collate; a batch must have at least one")
        self._began_with_none |= self._structure is None and samples[0] is None
        for sample in (sample for sample in samples if sample is not None) if self._began_with_none else ():
            if structure.infer(sample).kind != "leaf":
                problem = f"the first sample is None, but a later one is a {type(sample).__name__}"
                raise DataError(f"{problem}. {structure.NONE_ADVICE}")
        found = self._structure_of(samples[0])
        fields = self._fields_of(found)
        try:
            columns, detached, loose = columns_of(samples, found, fields, self._sequences, self._types)
        except BadSample as bad:
            return UnpaddedBatch(found, len(samples), {}, refusal=(bad, label_in(samples[bad.index])))
        if self._like is None and not self._types:
            self._types.update({name: _type_of(column) for name, column in columns.items()})
        unpadded = UnpaddedBatch(found, len(samples), columns, self._staying, detached=detached, loose=loose)
        return unpadded if unpadded.on_host and get_worker_info() is None else unpadded.join()

    def finish(self, unpadded: UnpaddedBatch, request: Request) -> tuple[Any, BatchInfo]:
        """Check the columns against earlier batches, and return the padded batch with what the gather knows of it."""
        with naming_samples(lambda at: _whereabouts(unpadded, request, at)):
            if unpadded.refusal is not None:
                raise unpadded.refusal[0]
            schema = self._schema_of(unpadded)
            arrays = {name: column for name, column in unpadded.columns.items() if isinstance(column, Column)}
            check_lengths(schema.specs, arrays)
            if (rows := request.shaping.rows) is not None and request.pieces is not None:
                _check_wholes(rows.field, arrays[rows.field].lengths(), request.pieces.wholes)
            if self._has_cells:
                schema = self._at_rates_of_cells(schema, arrays)
        if request.shaping is not UNSHAPED:
            request = request._replace(shaping=request.shaping.resolved(schema))
        if self._like is None:
            crop = {**cropped_fields(request.later_crops, schema), **request.shaping.crop}
            if self._watch is None or self._watch.crop != crop:
                self._watch = TwinWatch(schema, crop)
            self._watch.check(schema, arrays, is_widened=request.shaping.shapes is not None)
        if request.sample_indices is None and any(output.kind == "index" for output in schema.delivered):
            raise DataError(
                "the output 'sample_index' is unknown for these samples: it needs a map-style dataset and "
                "gpuloader.DataLoader, with in_order=True. Otherwise, make the index a field of the sample."
            )
        for name in unpadded.detached:
            raise DataError(
                f"field {name!r} requires grad, but padding copies its values, so no gradient would reach the samples. "
                "If they are only data, call .detach() on them. To train them, use a collate_fn of your own."
            )
        PaddingCollator.batches_made += 1
        in_worker = get_worker_info() is not None  # Whoever runs the workers moves the batch later.
        devices = dict.fromkeys(schema.devices, _runtime.CPU) if in_worker else schema.current_devices()
        program = self._program
        if program is None or program.schema is not schema or program.devices != devices:
            program = self._program = GatherProgram(schema, devices)
            self._read_in_place = program.read_by_kernels()
        if program.uses_cuda:
            _runtime.refuse_capture()
        columns: dict[str, Any] = unpadded.join(keeping=self._read_in_place).columns
        for name in schema.gathered:
            values, device = columns[name].values, devices[schema.specs[name].target.device]
            # The kernels stage what is on the host in one copy. What the pinning thread has staged can go as it is.
            if name not in self._read_in_place or not values.is_cpu or name in unpadded.pinned:
                columns[name].values = _runtime.move(values, device)
        return program.run(
            program.bind([columns], [unpadded.count]), np.arange(unpadded.count, dtype=np.int64), request
        )

    def rehearse(self, sample: Any, index: int) -> tuple[Schema, dict[str, int]]:
        """Return the schema of a batch of one sample, and that sample's length in each field with one ragged axis."""
        collator = copy.deepcopy(self)  # The stream's own first batch is still to set its types.
        unpadded = collator.prepare([sample])
        with naming_samples(lambda at: _whereabouts(unpadded, Request(sample_indices=np.array([index])), at)):
            if unpadded.refusal is not None:
                raise unpadded.refusal[0]
            schema = collator._schema_of(unpadded)
        columns: dict[str, Any] = unpadded.columns
        return schema, {
            name: columns[name].lengths().item() for name, spec in schema.specs.items() if len(spec.axes) == 1
        }

    def _structure_of(self, sample: Any) -> structure.Node:
        if self._structure is None:
            self._structure = _portable(structure.infer(sample, self._names))
        if self._like is None or self._structure.fits(sample):
            return self._structure
        # A tuple that gained or lost items at its end keeps the names of the others.
        keys = self._structure.keys if self._structure.kind == "tuple" and isinstance(sample, tuple | list) else None
        names = None if keys is None else [keys[at] if at < len(keys) else str(at) for at in range(len(sample))]
        return _portable(structure.infer(sample, names))

    def _fields_of(self, found: structure.Node) -> dict[str, Field]:
        """Return each field's options. They are worked out anew only for another structure or more known types."""
        earlier, known, named = self._named
        if earlier is found and known == len(self._types):
            return named
        fields, types = self.fields, self._types.copy()
        if self._like is not None:
            present = set(found.leaf_names())
            fields = {name: field for name, field in fields.items() if name in present or given(field)}
        named = declared.by_name(fields, found)
        for name, array in types.items():  # An axis that an earlier batch revealed holds for the later ones.
            if array is not None and RAGGED in array.shape and name in named and named[name].axis is None:
                named[name] = dataclasses.replace(named[name], axis=ragged_axes(array.shape)[0])
        self._named, self._sequences = (found, len(types), named), declared.sequences(named)
        self._staying = frozenset(name for name, field in named.items() if is_held(field))
        return named

    def _schema_of(self, unpadded: UnpaddedBatch) -> Schema:
        """Return the batch's schema, which is usually that of the batch before. Raise if the batch does not fit."""
        found = unpadded.structure
        types = {name: _type_of(column) for name, column in unpadded.columns.items()}
        if self._latest is not None and self._latest[:2] == (found, types):
            return self._latest[2]
        if self._like is None:
            found = self._structure = self._structure or found
            if set(unpadded.columns) != set(found.leaf_names()):
                raise BadSample(
                    "",
                    0,
                    f"found the fields {list(unpadded.columns)}, but earlier samples have {list(found.leaf_names())}. "
                    + (
                        f"The first sample is None. {structure.NONE_ADVICE}"
                        if found.kind == "leaf" and self._none_at_first
                        else "Give all samples one structure."
                    ),
                )
            if self._latest is None:
                self._note_how_it_began(unpadded)
            for name, array in types.items():
                if array is not None and (known := self._types.get(name)) is not None and array != known:
                    unpadded.follow(name, self._fields_of(found)[name], known)
                    types[name] = _type_of(unpadded.columns[name])
            if self._latest is not None and self._latest[:2] == (unpadded.structure, types):
                return self._latest[2]
        for name, array in types.items():
            self._check_type(name, array)
        like, twins = self._like, () if self._like is None else self._like.twins
        schema = schema_of(found, self._fields_of(found), unpadded.columns, self.outputs, self.device, like, twins)
        self._latest = unpadded.structure, types, schema.at_rates(self._sample_rates)
        self._has_cells = bool(cells(schema.specs))
        return self._latest[2]

    def _at_rates_of_cells(self, schema: Schema, arrays: Mapping[str, Column]) -> Schema:
        """Return `schema` with the rates of the `sampling_rate` cells. A stream must keep to its first rates."""
        rates = {**schema.sample_rates, **rates_in_cells(arrays, schema.sample_rates if self._like is None else {})}
        if rates != schema.sample_rates:
            assert self._latest is not None
            schema = schema.at_rates(rates)
            self._latest = *self._latest[:2], schema
        return schema

    def _note_how_it_began(self, first: UnpaddedBatch) -> None:
        """Note the fields that begin with None or empty lists, which are to blame if a later batch differs."""
        for name, column in first.columns.items():
            if not isinstance(column, Column):
                if column[0] is None:
                    self._none_at_first.add(name)
            elif is_blank(column) and column.shape == (RAGGED,):
                self._blank_at_first.add(name)

    def _check_type(self, name: str, array: ArrayType | None) -> None:
        known = self._types.setdefault(name, array) if self._like is None else self._types.get(name, array)
        if array == known or (known is None and self._like is not None):  # A subclass may turn text into numbers.
            return
        if array is not None and known is not None and (array.dtype, array.shape) == (known.dtype, known.shape):
            return  # Only some batches are all of 16-bit recordings.
        if name in self._none_at_first:
            raise DataError(
                f"field {name!r}: the first sample is None there, but a later one is {array}. {structure.NONE_ADVICE}"
            )
        if array is not None and name in self._blank_at_first:
            shape = tuple(max(size, 0) for size in array.shape)
            fix = (
                "The first batch had only empty lists there, which tell neither dtype nor shape. "
                f"Give an empty sample as torch.empty({shape}, dtype={array.dtype})"
            )
            fix += f", or pass Field(dtype={array.dtype})." if len(shape) == 1 else "."
        elif array is None or known is None:
            fix = "Give every sample numbers there, or none."
            if known is None:
                fix += f" If it is a sequence that began empty, pass fields={{{name!r}: Field(axis=0)}}."
        elif self._like is not None and (RAGGED not in known.shape or array.shape == known.shape):
            return  # Changed on purpose, and in a way that leaves the dataset's options meaningful.
        elif array.shape == known.shape:
            fix = f"Convert them all with Field(dtype={wider(known.dtype, array.dtype)})."
        elif len(array.shape) == len(known.shape) and RAGGED not in known.shape:
            axis = next(axis for axis, size in enumerate(array.shape) if size != known.shape[axis])
            fix = f"If it is a sequence, pass fields={{{name!r}: Field(axis={axis})}}."
        else:
            fix = "Give every sample the same shape but for its ragged axis."
        raise BadSample(name, 0, f"found {array or 'objects'}, but expected {known or 'objects'} as before. {fix}")


def _check_wholes(name: str, lengths: Ints, planned: Ints) -> None:
    """Refuse a sample that is longer than its pieces were planned for, since its end would be lost."""
    for at in np.flatnonzero(lengths > planned)[:1].tolist():
        problem = f"its length is {lengths[at]}, but its pieces were planned for {planned[at]}"
        raise BadSample(name, at, f"{problem}. Give bucket_by every sample's true length.")


def _portable(node: structure.Node) -> structure.Node:
    """Return `node` with only those of the samples' classes that batches need, so that a worker can send it."""
    return dataclasses.replace(
        node, children=tuple(map(_portable, node.children)), container=with_methods(node.container)
    )


def _type_of(column: Any) -> ArrayType | None:
    return column.array_type if isinstance(column, Column) else None


def _whereabouts(unpadded: UnpaddedBatch, request: Request, at: int) -> str:
    """Return the words that follow "sample 3" in an error: the sample's index in the dataset, and its label."""
    objects = {name: each[at] for name, each in unpadded.columns.items() if not isinstance(each, Column)}
    label = label_in(objects) if unpadded.refusal is None else unpadded.refusal[1]
    index = None if request.sample_indices is None else f"index {request.sample_indices[at]} of the dataset"
    return ", ".join(str(part) for part in ("counted in this batch", index, label) if part is not None)
