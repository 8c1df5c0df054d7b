"""`Column`: one field of every sample, unpadded."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dtypes import from_storage
from gpuloader._runtime import CPU
from gpuloader._schema.spec import RAGGED, ArrayType, ragged_axes
from gpuloader._storage.pages import Spans
from gpuloader._storage.scattered import Scattered, Values
from gpuloader._types import Ints


class Objects(Protocol):
    """A field that rides along: one object for each sample. In memory it is an array of references."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...

    def take(self, indices: Ints, /) -> npt.NDArray[np.object_]: ...


def objects_of(values: list[Any]) -> npt.NDArray[np.object_]:
    return np.fromiter(values, dtype=object, count=len(values))


@dataclasses.dataclass
class Column:
    """Samples end to end in one flat buffer, each in C order. Wherever `values` lives, the host has the offsets."""

    values: Values
    """The elements, in the storage dtype."""
    dtype: torch.dtype
    """The dtype delivered."""
    shape: tuple[int, ...]
    """The shape of one sample, with `RAGGED` for the axes that vary."""
    offsets: Ints | None = None
    """`[N + 1]` for a sequence: the running sum of lengths, or of the product of two."""
    sizes: Ints | None = None
    """`[N, 2]` for two ragged axes: each sample's size on both."""
    origin: torch.device | None = None
    """The device of the source's tensors, if they were all on one."""
    uploaded_offsets: dict[torch.device, tuple[torch.Tensor, torch.Tensor | None]] = dataclasses.field(
        default_factory=dict
    )
    """Copies of `offsets` and `sizes` on GPUs, where the kernel finds a sample from its index alone."""
    samples: tuple[torch.Tensor, ...] = ()
    """A streamed batch's samples, while they are still the dataset's own tensors. `values` is then empty."""
    addresses: Ints | None = None
    """The addresses of `samples`, if a kernel can read them where they lie."""
    checks: tuple[Callable[[], None], ...] = ()
    """The checksum tests that `verify` has still to run, for values from saved files. Objects may have some too."""

    @classmethod
    def of(
        cls,
        values: Values,
        dtype: torch.dtype,
        shapes: Ints,
        axes: tuple[int, ...],
        origin: torch.device | None,
    ) -> "Column":
        """Make a column of samples whose `shapes`, `[N, rank]`, vary only on `axes`."""
        shape = tuple(RAGGED if axis in axes else size for axis, size in enumerate(shapes[0].tolist()))
        if not axes:
            return cls(values, dtype, shape, origin=origin)
        sizes = np.ascontiguousarray(shapes[:, axes]) if len(axes) == 2 else None
        offsets = np.zeros(len(shapes) + 1, dtype=np.int64)
        (shapes[:, axes[0]] if sizes is None else sizes.prod(axis=1)).cumsum(out=offsets[1:])
        return cls(values, dtype, shape, offsets, sizes, origin)

    @property
    def array_type(self) -> ArrayType:
        return ArrayType(self.dtype, self.values.dtype, self.shape)

    @property
    def tensor(self) -> torch.Tensor:
        """`values`, where they are known to be one tensor: on a device, after a write, or in a streamed batch."""
        assert isinstance(self.values, torch.Tensor)
        return self.values

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(index.nbytes for index in (self.offsets, self.sizes) if index is not None)

    def lengths(self) -> Ints:
        """Return a new array of every sample's length: `[N]`, or `[N, 2]` for two ragged axes."""
        assert self.offsets is not None
        return self.offsets[1:] - self.offsets[:-1] if self.sizes is None else self.sizes.copy()

    def lengths_at(self, indices: Ints) -> Ints:
        """Return what `lengths` has for these samples."""
        assert self.offsets is not None
        return self.offsets[indices + 1] - self.offsets[indices] if self.sizes is None else self.sizes[indices]

    def shapes_at(self, indices: Ints) -> Ints:
        """Return the shape of each of these samples: `[samples, rank]`."""
        shapes = np.tile(np.array(self.shape, dtype=np.int64), (len(indices), 1))
        if self.offsets is not None:
            shapes[:, ragged_axes(self.shape)] = self.lengths_at(indices).reshape(len(indices), -1)
        return shapes

    def starts_at(self, indices: Ints) -> Ints:
        """Return the element of `values` at which each of these samples begins. Index N gives the end."""
        return (indices if self.offsets is None else self.offsets[indices]) * abs(math.prod(self.shape))

    def addresses_at(self, indices: Ints) -> Ints:
        """Return the address at which each of these samples begins."""
        if isinstance(self.values, Scattered):
            return self.values.addresses[indices]
        if self.addresses is not None:
            return self.addresses[indices]
        return self.values.data_ptr() + self.starts_at(indices) * self.values.dtype.itemsize

    def elements_at(self, indices: Ints) -> Ints:
        """Return the number of elements in each of these samples."""
        return self.starts_at(indices + 1) - self.starts_at(indices)

    def spans(self, indices: Ints) -> list[Spans]:
        return [(self.addresses_at(indices), self.elements_at(indices) * self.values.dtype.itemsize)]

    def scattered(self, indices: Ints) -> Scattered:
        """Return the values of these samples, which must be on the host, without reading them."""
        tensors = self.values.tensors if isinstance(self.values, Scattered) else [self.values]
        return Scattered(tensors, self.addresses_at(indices), np.append(0, self.elements_at(indices).cumsum()))

    def joined(self) -> "Column":
        """Return the column with its `samples` copied into `values`."""
        flat = self.samples if self.shape[:1] == (RAGGED,) and self.sizes is None else map(torch.ravel, self.samples)
        values = torch.cat(tuple(flat)).detach().contiguous().view(-1)
        return Column(values, self.dtype, self.shape, self.offsets, self.sizes, self.origin)

    def samples_at(self, elements: int | Ints) -> Any:
        """Return the sample that each of these elements of `values` belongs to."""
        steps = elements // abs(math.prod(self.shape))
        return steps if self.offsets is None else self.offsets.searchsorted(steps, side="right") - 1

    def sample(self, index: int) -> torch.Tensor:
        """Return a view of one sample, in the storage dtype."""
        begin, end = (index, index + 1) if self.offsets is None else self.offsets[index : index + 2].tolist()
        sizes = iter([end - begin] if self.sizes is None else self.sizes[index].tolist())
        unit = abs(math.prod(self.shape))
        shape = [next(sizes) if size == RAGGED else size for size in self.shape]
        return self.values[begin * unit : end * unit].view(shape)


def value_of(column: Column | Objects, index: int, device: torch.device = CPU) -> Any:
    """Return one sample's object, or a copy of its array on `device`, in the dtype that is delivered."""
    if not isinstance(column, Column):
        return column[index]
    return from_storage(column.sample(index).to(device, copy=True), column.dtype)


def verify(*columns: Any) -> None:
    """Raise `DataError` if these columns come from a damaged file. Call this before copying their values for good."""
    for column in (column for column in columns if getattr(column, "checks", ())):
        for check in column.checks:
            check()
        column.checks = ()  # They keep the file mapped.


builds: list[None] = []
"""Has an entry for each dataset that this process is building. It is global, as a source may read in threads."""


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Verify whatever is read from a saved file during the block, since a new dataset may copy it for good."""
    builds.append(None)
    try:
        yield
    finally:
        builds.pop()


Columns: TypeAlias = Mapping[str, Column | Objects]
"""Every field of some samples, by name."""


def unattached(column: Any) -> Any:
    """Return a new record of the same values, for another store. It forgets the source's device."""
    if not isinstance(column, Column):  # One array in two datasets would still be one after they are pickled together.
        return column.view() if isinstance(column, np.ndarray) else column
    return dataclasses.replace(column, origin=None, uploaded_offsets=dict(column.uploaded_offsets))
