"""Fields whose samples do not lie end to end, because they are in several files or are only some of one file's."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dtypes import to_bytes
from gpuloader._runtime import CPU
from gpuloader._storage.pages import Spans, ask_for, spans_of
from gpuloader._types import Ints


class Scattered:
    """Stands in for a flat tensor on the host, and copies only what a slice asks for.

    An upload makes one ordinary tensor of the values. Until then, the kernels read each sample at its address.
    """

    device, is_cpu, is_cuda = CPU, True, False

    def __init__(self, tensors: Sequence[torch.Tensor], addresses: Ints, bounds: Ints) -> None:
        """Sample `i` is at `addresses[i]`, in one of `tensors`, and stands for the elements from `bounds[i]` on."""
        self.tensors, self.addresses, self.bounds = sorted(tensors, key=torch.Tensor.data_ptr), addresses, bounds
        self.dtype = tensors[0].dtype
        self._bases = np.array([each.data_ptr() for each in self.tensors], np.int64)
        self._bytes = [to_bytes(each) for each in self.tensors]

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def nbytes(self) -> int:
        return len(self) * self.dtype.itemsize

    def data_ptr(self) -> int:
        return 0

    def __getitem__(self, elements: slice) -> torch.Tensor:
        """Return these elements: as a view if they lie together, and else as a copy."""
        start, stop, _ = elements.indices(len(self))
        if start >= stop:
            return torch.empty(0, dtype=self.dtype, device=CPU)
        first, end = int(self.bounds.searchsorted(start, "right")) - 1, int(self.bounds.searchsorted(stop))
        parts, places = self.places(slice(first, end))
        places[0] += start - self.bounds[first]
        tensor, begin = self.tensors[int(parts[0])], int(places[0])
        if end - first == 1:
            return tensor[begin : begin + stop - start]
        ends = places + np.diff(self.bounds[first : end + 1].clip(start, stop))
        breaks = np.flatnonzero((places[1:] != ends[:-1]) | (parts[1:] != parts[:-1]))
        if not len(breaks):
            return tensor[begin : begin + stop - start]
        heads, tails, size = np.append(0, breaks + 1), np.append(breaks, -1), self.dtype.itemsize
        ask_for([(self.addresses[first:end], (ends - places) * size)])
        runs = zip(parts[heads].tolist(), (places[heads] * size).tolist(), (ends[tails] * size).tolist(), strict=True)
        return torch.frombuffer(bytearray().join([self._bytes[part][a:b] for part, a, b in runs]), dtype=self.dtype)

    def places(self, samples: Ints | slice) -> tuple[Ints, Ints]:
        """Return which of `tensors` each of these samples is in, and its first element there."""
        addresses = self.addresses[samples]
        parts = self._bases.searchsorted(addresses, "right") - 1
        return parts, (addresses - self._bases[parts]) // self.dtype.itemsize


Values: TypeAlias = torch.Tensor | Scattered


def settled(values: Scattered) -> Values:
    """Return the values as one tensor if that is no larger than their samples' addresses, and else as they are."""
    return values[:].clone() if values.nbytes <= values.addresses.nbytes else values


def as_tensors(values: Sequence[Values], parts: Ints, samples: Ints, starts: Ints, unit: int) -> tuple[Any, Ints, Ints]:
    """Return the plain tensors behind `values`, with `parts` and `starts` changed to find the `samples` in those."""
    tensors, found, starts = list[torch.Tensor](), parts.copy(), starts.copy()
    for part, each in enumerate(values):
        rows = parts == part
        found[rows] = len(tensors)
        if isinstance(each, Scattered):
            inside, elements = each.places(samples[rows])
            found[rows], starts[rows] = len(tensors) + inside, elements // max(unit, 1)
        tensors += each.tensors if isinstance(each, Scattered) else [each]
    return tensors, found, starts


class JoinedObjects:
    """Several parts' `Objects`, end to end."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.firsts = parts, [0, *itertools.accumulate(map(len, parts))]
        self.checks = tuple(check for part in parts for check in getattr(part, "checks", ()))

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: int) -> Any:
        part = bisect.bisect(self.firsts, index) - 1
        return self.parts[part][index - self.firsts[part]]

    def take(self, indices: Ints) -> npt.NDArray[np.object_]:
        return np.fromiter(map(self.__getitem__, indices.tolist()), dtype=object, count=len(indices))

    def spans(self, indices: Ints) -> list[Spans]:
        owners = np.searchsorted(self.firsts, indices, side="right") - 1
        own = ((self.parts[part], indices[owners == part] - self.firsts[part]) for part in np.unique(owners).tolist())
        return [spans for each in own for spans in spans_of(*each)]


class TakenObjects:
    """A field's `Objects` for just some of its samples."""

    def __init__(self, whole: Any, indices: Ints) -> None:
        self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._whole[int(self._indices[index])]

    def take(self, indices: Ints) -> Any:
        return self._whole.take(self._indices[indices])

    def spans(self, indices: Ints) -> list[Spans]:
        return spans_of(self._whole, self._indices[indices])
