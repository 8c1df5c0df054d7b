"""The collate object. It holds the fast path, so a framework that rebuilds the loader keeps it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuloader._collate import lists
from gpuloader._collate.engine import Engine
from gpuloader._collate.samples import Samples
from gpuloader._collate.view import View
from gpuloader._errors import DataError, naming_samples
from gpuloader._store import declared, structure
from gpuloader._store.outputs import walk
from gpuloader._store.schema import Schema
from gpuloader._store.store import Store
from gpuloader._types import Ints


class Collate:
    """A `collate_fn` that gives batches of one schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Gather untouched samples of a like dataset straight from its store, and pad any others."""
        if isinstance(samples, Samples) and samples.view is not None and self.serves(samples.view):
            return self.gather(samples.view, samples.view.locate(samples.indices))
        return self._pad(samples)

    def serves(self, view: View) -> bool:
        return view.schema is self.schema or view.schema == self.schema

    def gather(self, view: View, located: Ints) -> Any:
        return view.engine().batch(located)

    def _pad(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise DataError("there are no samples to collate; use dataset.batch([]) for an empty batch")
        if any(output.kind == "index" for output in walk(self.schema.tree)):
            raise DataError(
                "the output 'sample_index' is unknown for a plain list of samples. Load them with "
                "gpuloader.DataLoader straight from the GPUDataset, or store the index as a field."
            )
        found = self._structure_of(samples[0])
        unstored = {name: dataclasses.replace(each, storage_dtype=None) for name, each in self.schema.fields.items()}
        fields = declared.by_name(unstored, found)
        with naming_samples(lambda _: "counted within this batch"):
            columns = lists.columns_of(samples, found, fields, self.schema.specs)
            schema = Schema.of(found, fields, columns, self.schema.outputs, self.schema.device, self.schema)
        return Engine([Store(schema, columns, len(samples))]).batch(np.arange(len(samples), dtype=np.int64))

    def _structure_of(self, sample: Any) -> structure.Node:
        """The dataset's structure, unless the sample has gained keys since it was read."""
        ours = self.schema.structure
        return structure.infer(sample) if ours.kind == "mapping" and not ours.fits(sample) else ours
