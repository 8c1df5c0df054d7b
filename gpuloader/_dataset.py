"""`GPUDataset`."""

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
from gpuloader._compat.lazy_samples import LazySamples, is_asked_through_a_wrapper, samples_of_a_bypassed_wrapper
from gpuloader._compat.rebuilding import CollateFn
from gpuloader._derived import mapping, overwriting, reformatting
from gpuloader._dtypes import from_storage
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.samples import SampleGatherer
from gpuloader._gather.view import checked_index, checked_indices
from gpuloader._ingest import reading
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

_Self = TypeVar("_Self", bound="GPUDataset")


class GPUDataset(Dataset[Any]):
    """A dataset that stores each field unpadded on its device, and pads while it gathers.

    The source is read and checked here, once. It moves to the devices at the first batch or at `upload()`.

    Args:
        source: A map-style dataset, a sequence or a finite iterable of samples. A sample is a mapping, a
            dataclass, a tuple, a list, or one bare array or number, which becomes the field `"data"`.
            A Hugging Face `Dataset`, a `pyarrow.Table` or a `DataFrame` is read column by column. Another
            `GPUDataset` shares its stored fields and keeps its options, which the arguments override one by one.
        fields: Options by field name, or by position for tuples. Nested names are joined with dots.
        names: Names for the positions of tuple samples.
        outputs: What a batch holds, in order: fields, their lengths and masks, and `"sample_index"`. A mapping
            renames them too, as in `{"labels": "label"}`.
        device: Where fields go that name no device. By default, the current accelerator, or else the CPU.
        memory_limit: What all live datasets may hold on a device: bytes as an int, or a share of its total
            memory as a float. Fields that don't fit stay on the host, with a warning.
        num_workers: Processes that read a map-style source. Lists and iterables are read in this process.
        progress: Whether to show a progress bar. By default, only on a terminal.
        allow_random: Accept one snapshot of a source that draws random numbers, or has `set_epoch`.

    Raises:
        DataError: A sample does not fit the others or the options. The message names it, and the fix.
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
                source,
                self._given,
                names=names,
                outputs=outputs,
                device=device,
                num_workers=num_workers,
                progress=progress,
                allow_random=allow_random,
                memory_limit=memory_limit,
                store_of=store_of,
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
        """The constructor sets this. An unpickled dataset has it under the name that pickles use."""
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
        """Pickles name this method, so that they need name no private module. It must stay."""
        return pickling.stored_from(state)

    @classmethod
    def from_padded(
        cls: type[_Self],
        tensors: Mapping[str, Any],
        lengths: Mapping[str, Any],
        fields: Mapping[str, Field] | None = None,
        **options: Any,
    ) -> _Self:
        """A dataset from arrays that are already padded, on the side that `pad_side` names.

        Args:
            tensors: Each field's array or list, with samples along the first axis.
            lengths: `[N]` for each padded field, or `[N, 2]` for two ragged axes.
            fields: As for the constructor. A padded field whose samples have several axes needs `axis`.
            options: The constructor's other arguments.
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
        """A dataset from a file made by `save` or by `gpuloader pack`. No pickle is involved.

        The file is mapped, not read, so it may be larger than memory, and processes that load it share its pages.
        The dataset pickles as the file's path and identity.

        Args:
            path: The file, or a list or a glob of parts, which make one dataset. While it is in use a file may
                be replaced, as `save` does, but not changed in place.
            fields: These override the saved fields, option by option. One that changes the dtype in which a
                field is stored has that field converted, in memory.
            shard: Under gpuloader's `DataLoader` with a `DistributedSampler`, give each rank a fixed share of the
                samples, and upload only that. Indices stay global, and any other sample is served from the file.
            options: The constructor's other arguments. `outputs` defaults to the saved ones.

        Raises:
            DataError: The file is missing, truncated, damaged, foreign or of a newer version. Or a part is missing,
                repeated or unlike the others.
        """
        if not isinstance(shard, bool):
            raise DataError(f"shard must be True or False, as the sampler has the rank; found {shard!r}")
        saved = parts.open_saved(path)
        saved.shard = shard
        return cls(saved, fields, **options)  # type: ignore[arg-type]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples, `fields` and `outputs` to one safetensors file, for `load`.

        Any old file is replaced only once the new one is whole and on the disk.

        Raises:
            DataError: A value that is no array is not text, a path or a JSON value.
            OSError: The file cannot be written. The old one is unchanged.
        """
        saving.save(self._stored, os.fspath(path))

    def __len__(self) -> int:
        return self._store.count

    def __getitem__(self, index: int) -> Any:
        """A copy of one unpadded sample in the source's structure. Numbers are tensors with no axes."""
        self._store.check_open()
        return self._stored.sample(checked_index(index, self._store.count))

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """torch's hook for fetching a whole batch, which `collate` then gathers in one go.

        It is None when a wrapper forwards the request for it: torch would bypass that wrapper's `__getitem__`.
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
        """The collated batch of these samples. It shares no memory with the dataset or with other batches."""
        checked = checked_indices(indices, len(self))
        if type(self).__getitem__ is GPUDataset.__getitem__:
            PaddingCollator.batches_made += 1
            return self._gatherer.batch(checked_indices(checked, self._store.count))[0]
        collator = self._collate_fn.collation.collator
        return collator.finish(collator.prepare(self._fetch(checked.tolist())), Request(sample_indices=checked))[0]

    @property
    def collate(self) -> Callable[[Sequence[Any]], Any]:
        """A `collate_fn`. It gives torch's own DataLoader the fast path, and pads any list of like samples."""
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
        """The rate of its waveforms in Hz, or None if that is not known or its fields have several."""
        rates = set(self._stored.schema.sample_rates.values())
        return rates.pop() if len(rates) == 1 else None

    def lengths_of(self, name: str | int) -> torch.Tensor:
        """Every sample's length in a sequence field: CPU int64 `[N]`, or `[N, 2]` for two ragged axes."""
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
        """Every sample's value in a field that is no sequence: a CPU tensor `[N, ...]`, or a list of objects."""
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
        """A new dataset in the same order, with the fields that `fn` adds or replaces. The others are shared.

        Args:
            fn: From a batch on the device to a mapping, run under `no_grad`. A list runs in order, as a loader's
                transforms do. A field `x` with an `x_lengths` beside it is stored without its padding.
            fields: Options for the fields that `fn` gives. They also say how those are padded, and a padded one whose
                samples have several axes needs `axis`, unless a built-in transform made it.
            drop: Old fields to leave out.
            progress: Whether to show a progress bar. By default, only on a terminal.

        Raises:
            DataError: A result does not fit. This and any error from `fn` name the samples.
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
        result._given, result._stored = (
            {},
            mapping.mapped(
                self._stored, steps, fields, batch_size=batch_size, inputs=inputs, drop=drop, progress=progress
            ),
        )
        return result

    def write(self, indices: Iterable[int] | torch.Tensor, values: Mapping[Any, Any]) -> None:
        """Overwrite these samples in this dataset and process. Every batch that is asked for afterwards sees it.

        Lengths never change, and of equal indices the last wins. A file, or a dataset that shares the field, is not
        changed: the field is copied first. The host does not wait for the GPU, unless indices or lengths are there.

        Args:
            values: For each field to write, a tensor as a batch would hold it, or a list of unpadded samples.

        Raises:
            DataError: A value does not fit, and nothing was changed. If only the GPU can tell, as when a value there
                overflows `storage_dtype`, a later use of the dataset raises it.
        """
        overwriting.write(self._stored, checked_indices(indices, self._store.count), values)

    @property
    def nbytes(self) -> int:
        """The bytes stored for all array fields, with their offsets. Strings and other objects are not counted."""
        return self._store.nbytes

    def plan(self) -> placement.MemoryPlan:
        """A printable table of each field's bytes and home, as it is or as an upload would make it now."""
        return uploaded_part(self._stored, for_good=False).store.plan(self._stored.schema.gathered)

    def upload(self: _Self) -> _Self:
        """Move the data to its devices now rather than at the first batch, and free the host copy.

        Raises:
            MemoryPlanError: It does not fit. The dataset is unchanged, and can be uploaded again.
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


def store_of(source: Any) -> Stored | None:
    """The store of a source that is a `GPUDataset`, unless a subclass fetches or counts samples in its own way."""
    stock = all(getattr(type(source), hook, None) is getattr(GPUDataset, hook) for hook in ("__getitem__", "__len__"))
    return source._stored if stock else None


def _listed(option: str, names: Any) -> list[Any]:
    if not isinstance(names, Iterable):
        raise DataError(f"{option} must be a list of fields' names, such as ['text']; found {names!r}")
    return [names] if isinstance(names, str) else list(names)


copyreg.pickle(Stored, lambda stored: (GPUDataset._restore, (pickling.state_of(stored),)))
old_pickles.install()
