"""`GPUDataset`: a dataset that is read once, and stored unpadded where its batches are needed."""

import copyreg
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from gpuloader import _runtime
from gpuloader._compat import old_pickles
from gpuloader._compat.collate_fn import CollateFn
from gpuloader._compat.lazy_samples import LazySamples, is_asked_through_a_wrapper, samples_of_a_bypassed_wrapper
from gpuloader._derived import mapping, overwriting, reformatting
from gpuloader._dtypes import from_storage
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.samples import SampleGatherer
from gpuloader._gather.view import checked_index, checked_indices
from gpuloader._ingest import reading
from gpuloader._ingest.columns import store_of
from gpuloader._ingest.padded import Padded
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import is_whole
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.sharding import uploaded_part
from gpuloader._saved import loading, parts, pickling, saving
from gpuloader._saved.file import Saved
from gpuloader._schema import declared
from gpuloader._storage import homes, placement
from gpuloader._storage.column import Column, verify
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT, Store
from gpuloader._storage.stored import Stored
from gpuloader._types import DeviceLike
from gpuloader.sources._hugging_face import with_waveforms

_Self = TypeVar("_Self", bound="GPUDataset")


class GPUDataset(Dataset[Any]):
    """A dataset that stores each field unpadded on its device, and pads while it gathers a batch.

    The source is read and checked once, by the constructor. The data moves to its devices at the first batch, or at
    `upload()`.

        data = GPUDataset(samples, {"mel": Field(pad_value=-11.5, mask=True)})
        loader = DataLoader(data, batch_size=32, shuffle=True)

    Args:
        source: A map-style dataset, a sequence or a finite iterable of samples. A sample is a mapping, a
            dataclass, a tuple, a list, or one bare array or number, which becomes the field `"data"`.
            A Hugging Face `Dataset`, a `pyarrow.Table` or a `DataFrame` is read column by column. If the source is
            another `GPUDataset`, the two use the same stored fields, and the other arguments override its options
            one by one.
        fields: A `Field` of options for each field that needs any, by name, or by position for tuples. Nested names
            are joined with dots.
        names: Names for the positions of tuple samples.
        outputs: What a batch holds, in order: fields, their lengths and masks, and `"sample_index"`. A mapping
            renames them too, as in `{"labels": "label"}`. By default, every field and each sequence's lengths.
        device: Where batches deliver the fields that name no device. By default, the current accelerator, or else
            the CPU.
        memory_limit: What all live datasets together may hold on a device: bytes as an int, or a fraction of the
            device's memory as a float. Fields that do not fit stay on the host, with a warning.
        num_workers: The number of processes that read a map-style source. Lists and iterables are read in this process.
        progress: Whether to show a progress bar. By default, only on a terminal.
        allow_random: Whether to accept one snapshot of a source that draws random numbers, or has `set_epoch`. Such a
            source is refused by default, since every epoch would get the same samples.

    Raises:
        DataError: A sample does not fit the others or the options. The message names the sample, and the fix.
    """

    __module__ = "gpuloader"

    def __init__(
        self,
        source: Dataset[Any] | Iterable[Any],
        fields: Mapping[Any, Field] | None = None,
        *,
        names: Sequence[str] | None = None,
        outputs: Sequence[str | int] | Mapping[str, str | int] | None = None,
        device: DeviceLike | None = None,
        memory_limit: int | float = DEFAULT_MEMORY_LIMIT,
        num_workers: int = 0,
        progress: bool | None = None,
        allow_random: bool = False,
    ) -> None:
        self._given = declared.check_fields(fields)
        device = None if device is None else _runtime.existing_device(device, "the dataset")
        other = store_of(source)
        if other is not None and memory_limit is DEFAULT_MEMORY_LIMIT:  # The very object, so none was given.
            memory_limit = other.store.memory_limit
        memory_limit = placement.check_limit(memory_limit)
        if isinstance(source, Saved):
            self._stored = loading.load(
                source, self._given, names=names, outputs=outputs, device=device, memory_limit=memory_limit
            )
        elif other is not None and other.count and (names is None or tuple(names) == other.schema.structure.keys):
            self._stored = reformatting.reformatted(other, self._given, outputs, device, memory_limit)
        else:
            self._stored = reading.read(
                with_waveforms(source),
                self._given,
                names=names,
                outputs=outputs,
                device=device,
                num_workers=num_workers,
                progress=progress,
                allow_random=allow_random,
                memory_limit=memory_limit,
            )
        if type(source).__module__.partition(".")[0] not in ("builtins", "gpuloader", "numpy") and not torch.is_tensor(
            source
        ):
            self._source_names = type(source).__name__, [name for name in dir(source) if not name.startswith("_")]

    if not TYPE_CHECKING:  # Or type checkers would allow any attribute.

        def __getattr__(self, name: str) -> Any:
            if hasattr(super(), "__getattr__"):  # A subclass may have one among its other bases.
                return super().__getattr__(name)
            kind, names = vars(self).get("_source_names", ("", ()))
            hint = (
                f". Its source, a {kind}, had one, but only the samples are kept. Build the sampler from the source, "
                f"or copy the attribute: data.{name} = source.{name}. For lengths, see data.lengths_of(field)."
            )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint * (name in names)}")

    @functools.cached_property
    def _stored(self) -> Stored:
        """The columns and options. An unpickled dataset finds them under the name that pickles use."""
        stored: Stored = vars(self).pop("_store")
        return stored

    @property
    def _store(self) -> Store:
        return self._stored.store

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer([self._stored])

    @functools.cached_property
    def _sample_gatherer(self) -> SampleGatherer:
        return SampleGatherer([self._stored])

    @functools.cached_property
    def _collate_fn(self) -> CollateFn:
        return CollateFn(Collation(PaddingCollator.like(self._stored.schema), self._stored.schema))

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_gatherer", "_sample_gatherer", "_collate_fn", *old_pickles.ATTRIBUTES)
        return {
            "_store" if name == "_stored" else name: each for name, each in vars(self).items() if name not in derived
        }

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Stored:
        """Rebuild the contents of a pickled dataset. Pickles name this method, so it must keep its name."""
        return pickling.stored_from(state)

    @classmethod
    def from_padded(
        cls: type[_Self],
        tensors: Mapping[str, Any],
        lengths: Mapping[str, Any],
        fields: Mapping[str, Field] | None = None,
        **options: Any,
    ) -> _Self:
        """Make a dataset from arrays that are already padded. The padding is not stored.

        Args:
            tensors: Each field's array or list, with the samples along the first axis.
            lengths: Each padded field's lengths: `[N]`, or `[N, 2]` for two ragged axes.
            fields: A `Field` of options for each field that needs any. Its `pad_side` also says where the padding in
                `tensors` is. A padded field whose samples have several axes needs `axis`.
            **options: Any other arguments of `GPUDataset`.
        """
        source = Padded(tensors, lengths, declared.check_fields(fields))
        return cls(source, source.fields, **options)  # type: ignore[arg-type]

    @classmethod
    def load(
        cls: type[_Self],
        path: parts.Paths,
        fields: Mapping[Any, Field] | None = None,
        *,
        shard: bool = False,
        **options: Any,
    ) -> _Self:
        """Open a dataset that was written by `save` or by `gpuloader pack`. No pickle is involved.

        The file is mapped, not read, so it may be larger than memory, and all processes that load it use the same
        pages. A pickle of the dataset holds only the file's path and identity.

        Args:
            path: The file, or a list or a glob of parts, which make one dataset. While a file is in use it may
                be replaced, as `save` does, but not changed in place.
            fields: A `Field` for each field whose saved options are to be overridden, option by option. If that
                changes the dtype in which a field is stored, the field is converted, in memory.
            shard: Whether each rank keeps to a fixed share of the samples, and uploads only those. It takes effect
                under gpuloader's `DataLoader` with a `DistributedSampler`. Indices stay global, and any other sample
                is served from the file.
            **options: Any other arguments of `GPUDataset`. `outputs` defaults to the saved outputs.

        Raises:
            DataError: The file is missing, truncated, damaged, foreign or of a newer version. Or a part is missing,
                repeated or unlike the others.
        """
        if not isinstance(shard, bool):
            raise DataError(f"shard must be True or False, as the sampler has the rank; found {shard!r}")
        saved = parts.open_saved(path, declared.check_fields(fields))
        saved.shard = shard
        return cls(saved, fields, **options)  # type: ignore[arg-type]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples, `fields` and `outputs` to one safetensors file, for `load`.

        Args:
            path: The file to write. An existing file is replaced only once the new one is whole and on the disk.

        Raises:
            DataError: A field holds objects other than text, paths or JSON values.
            OSError: The file cannot be written. An existing file is unchanged.
        """
        saving.save(self._stored, os.fspath(path))

    def __len__(self) -> int:
        return self._stored.store.count

    def __getitem__(self, index: int) -> Any:
        """Return a copy of one unpadded sample, in the source's structure. Numbers become tensors with no axes."""
        store = self._stored.store
        store.check_open()
        return self._stored.sample(checked_index(index, store.count))

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """torch's hook for fetching a whole batch, which `collate` then gathers in one go.

        The hook is None when a wrapper forwards the request for it, or torch would bypass that wrapper's `__getitem__`.
        """
        return None if is_asked_through_a_wrapper(self) else self._fetch

    def _fetch(self, indices: Sequence[int]) -> list[Any]:
        if (samples := samples_of_a_bypassed_wrapper()) is not None:
            return samples
        if type(self).__getitem__ is not GPUDataset.__getitem__:
            self._stored.upload()
            return [self[index] for index in indices]
        self._store.check_usable()
        return LazySamples(self._gatherer, checked_indices(indices, self._store.count), self._sample_gatherer.samples)

    def batch(self, indices: Iterable[int] | torch.Tensor) -> Any:
        """Return the collated batch of some samples. It has no memory in common with the dataset or other batches.

        Args:
            indices: The samples, in the batch's order. They may repeat, and negative ones count from the end.
        """
        checked = checked_indices(indices, len(self))
        if type(self).__getitem__ is GPUDataset.__getitem__:
            PaddingCollator.batches_made += 1
            return self._gatherer.batch(checked_indices(checked, self._stored.store.count))[0]
        collator = self._collate_fn.collation.collator
        return collator.finish(collator.prepare(self._fetch(checked.tolist())), Request(sample_indices=checked))[0]

    @property
    def collate(self) -> Callable[[Sequence[Any]], Any]:
        """A `collate_fn` that gives torch's own DataLoader the fast path, and pads any list of like samples."""
        return self._collate_fn

    @property
    def fields(self) -> dict[Any, Field]:
        """Every field's options as given, plus each inferred `axis`. Unnamed positions are keyed by number."""
        schema = self._stored.schema
        if not self._store.count:
            return dict(self._given)
        positional = schema.structure.kind == "tuple"
        numbers = {str(at): at for at, key in enumerate(schema.structure.keys) if positional and key == str(at)}
        return {numbers.get(name, name): field for name, field in schema.fields.items()}

    @functools.cached_property
    def sample_rate(self) -> int | None:
        """The sample rate of the dataset's waveforms in Hz, or None if it is unknown or differs between fields."""
        rates = set(self._stored.schema.sample_rates.values())
        return rates.pop() if len(rates) == 1 else None

    def lengths_of(self, name: str | int) -> torch.Tensor:
        """Return every sample's length in a sequence field: CPU int64 `[N]`, or `[N, 2]` for two ragged axes.

        Args:
            name: The field's name, or its position in a tuple.
        """
        self._store.check_open()
        if not self._store.count:
            return torch.empty(0, dtype=torch.int64, device="cpu")
        name = declared.leaf_named(name, self._stored.schema.structure)
        spec = self._stored.schema.specs.get(name)
        if spec is None or not spec.axes:
            raise DataError(
                f"field {name!r} is not a sequence, so it has no lengths. "
                f"If its arrays just happen to be equally long, pass fields={{{name!r}: Field(axis=...)}}."
            )
        return torch.from_numpy(self._store.column(name).lengths())

    def values_of(self, name: str | int) -> Any:
        """Return every sample's value in a field that is not a sequence: a CPU tensor `[N, ...]`, or a list of objects.

        Args:
            name: The field's name, or its position in a tuple.
        """
        self._store.check_usable()
        if not self._store.count:
            return torch.empty(0, device="cpu")
        name = declared.leaf_named(name, self._stored.schema.structure)
        column = self._store.columns()[name]
        verify(column)
        if not isinstance(column, Column):
            return column.take(np.arange(self._store.count)).tolist()
        if column.offsets is not None:
            raise DataError(
                f"field {name!r} is a sequence, so its samples make no one tensor. "
                "Use lengths_of for their lengths, or map to compute a value from each."
            )
        return from_storage(homes.copied(column.values, _runtime.CPU), column.dtype).view(
            self._store.count, *column.shape
        )

    def map(
        self,
        fn: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
        fields: Mapping[Any, Field] | None = None,
        *,
        batch_size: int = 32,
        inputs: Iterable[str] | None = None,
        drop: Iterable[str] = (),
        progress: bool | None = None,
    ) -> "GPUDataset":
        """Return a new dataset with the fields that `fn` adds or replaces. The other fields are not copied.

            data = data.map(lambda batch: {"ids": tokenize(batch["text"])}, inputs=["text"])

        Args:
            fn: A function from a batch on the device to a mapping, run under `no_grad`. A list of them runs in order,
                as a loader's transforms do. A result `x` with an `x_lengths` beside it is stored without its padding.
            fields: Options for the fields of the new dataset. For a result of `fn` they also say how it is padded. A
                padded result whose samples have several axes needs `axis`, unless a built-in transform made it.
            batch_size: The number of samples that `fn` gets at a time.
            inputs: The fields that `fn` gets, each with its lengths and mask. No other field is read. By default,
                `fn` gets the dataset's whole batch.
            drop: Old fields to leave out of the new dataset.
            progress: Whether to show a progress bar. By default, only on a terminal.

        Raises:
            DataError: A result does not fit. The message names the samples, as does that of any error from `fn`.
        """
        steps = tuple(fn) if isinstance(fn, list | tuple) else (fn,)
        if not all(map(callable, steps)):
            raise DataError(f"map takes a callable from a batch to a mapping, or a list of them; found {fn!r}")
        if not (is_whole(batch_size) and batch_size):
            raise DataError(f"batch_size must be a positive integer; found {batch_size!r}")
        if store_of(self) is None:
            raise DataError(
                f"map would skip what {type(self).__name__} does to samples. Use GPUDataset(data).map(...)."
            )
        result, fields = GPUDataset.__new__(GPUDataset), declared.check_fields(fields)
        inputs, drop = None if inputs is None else _listed("inputs", inputs), _listed("drop", drop)
        result._given = {}
        result._stored = mapping.mapped(
            self._stored, steps, fields, batch_size=batch_size, inputs=inputs, drop=drop, progress=progress
        )
        return result

    def write(self, indices: Iterable[int] | torch.Tensor, values: Mapping[Any, Any]) -> None:
        """Overwrite some samples, in this dataset and process. Every batch that is asked for afterwards sees them.

        Lengths never change. Neither does a file, or another dataset that has the field: the field is copied first.
        The host does not wait for the GPU, unless the indices or lengths are there.

        Args:
            indices: The samples to overwrite. If an index repeats, its last value wins.
            values: For each field to write, a tensor as a batch would hold it, or a list of unpadded samples.

        Raises:
            DataError: A value does not fit, and nothing was changed. If only the GPU can tell, as when a value there
                overflows `storage_dtype`, a later use of the dataset raises the error.
        """
        overwriting.write(self._stored, checked_indices(indices, self._store.count), values)

    @property
    def nbytes(self) -> int:
        """The bytes stored for all array fields, with their offsets. Strings and other objects are not counted."""
        return self._store.nbytes

    def plan(self) -> placement.MemoryPlan:
        """Return a printable table of each field's bytes and home: as they are, or as an upload would make them."""
        return uploaded_part(self._stored, for_good=False).store.plan(self._stored.schema.gathered)

    def upload(self: _Self) -> _Self:
        """Move the data to its devices now rather than at the first batch, free the host's copy, and return `self`.

        Raises:
            MemoryPlanError: The data does not fit. The dataset is unchanged, and can be uploaded again.
        """
        uploaded_part(self._stored, for_good=True).upload()
        return self

    def close(self) -> None:
        """Wait for the current stream, and free the data. Batches stay valid; any other use raises `RuntimeError`."""
        self._store.close()

    def __enter__(self: _Self) -> _Self:
        self._store.check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        size = "closed" if self._store.closed else f"{self.nbytes:,} bytes"
        return f"{type(self).__name__}({len(self)} samples, fields {list(self.fields)}, {size})"


def _listed(option: str, names: Any) -> list[Any]:
    if not isinstance(names, Iterable):
        raise DataError(f"{option} must be a list of fields' names, such as ['text']; found {names!r}")
    return [names] if isinstance(names, str) else list(names)


copyreg.pickle(Stored, lambda stored: (GPUDataset._restore, (pickling.state_of(stored),)))
old_pickles.install()
