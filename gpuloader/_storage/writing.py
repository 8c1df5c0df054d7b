"""Overwriting samples in a store, wherever they live, without making the host wait for a GPU.

Values on a GPU are checked there. If any does not fit, none is written, and the error is raised once it is known.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits, is_pcm
from gpuloader._errors import DataError, naming_samples
from gpuloader._schema import casts
from gpuloader._storage import homes
from gpuloader._storage.column import Column
from gpuloader._storage.store import PendingWrite, Store
from gpuloader._types import Ints


class Runs(NamedTuple):
    """New values for one field, end to end. Run `r` is `counts[r]` elements, which go to `starts[r]` and after."""

    values: torch.Tensor
    starts: Ints
    counts: Ints
    samples: Ints
    """The sample that each run is in."""

    def by_sample(self) -> tuple[Ints, Ints]:
        """Return the number of elements that each sample gets, and the samples."""
        firsts = np.flatnonzero(np.diff(self.samples, prepend=-1))
        return np.add.reduceat(self.counts, firsts), self.samples[firsts]

    def sample_finder(self) -> Callable[[int], int]:
        """Return a function from a position in `values` to its sample, which does not keep the values alive."""
        _, _, counts, samples = self
        return lambda position: int(samples[counts.cumsum().searchsorted(position, side="right")])


class Verdict:
    """A GPU's check of one write's values. A store and its shards all accept or refuse the write by one verdict."""

    def __init__(self, checks: Mapping[str, torch.Tensor], arrays: Mapping[str, Runs]) -> None:
        self.checks = list(checks.values())
        self._reports = {name: (_runtime.fetch(check), arrays[name].sample_finder()) for name, check in checks.items()}
        self._is_told = False

    def finish(self, on_host: Sequence[Callable[[], None]]) -> None:
        """Write the fields on the host, once the GPU is done. If it refused the write, the first call raises."""
        was_told, self._is_told = self._is_told, True
        for name, (check, sample_at) in self._reports.items():
            if check[0] and was_told:
                return
            if check[0]:
                raise DataError(
                    f"an earlier write was refused, and changed nothing: field {name!r}, sample "
                    f"{sample_at(int(check[1]))} had a value that the field's dtype or storage_dtype cannot hold. "
                    "Correct the value, scale down audio that clips, or choose a wider one."
                )
        for put in on_host:
            put()


def write(
    store: Store, arrays: Mapping[str, Runs], objects: Mapping[str, Mapping[int, Any]], verdict: Verdict | None = None
) -> Verdict:
    """Overwrite distinct samples of `store`. To repeat a write in a shard, pass the verdict that it returned."""
    store.settle(lambda write: False)
    stored, checks = {}, {}
    for name, runs in arrays.items():
        stored[name], check = _in_storage_dtype(name, runs, store.column(name))
        if check is not None:
            checks[name] = check
    tensors = [*stored.values(), *(store.column(name).values for name in arrays), *(verdict.checks if verdict else ())]
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    gpus |= set(filter(_runtime.is_cuda, store.fixed_devices.values()))
    if gpus:
        _runtime.refuse_capture("a dataset was written to", "Write outside the capture.")

    on_host: list[Callable[[], None]] = []
    with contextlib.ExitStack() as stack:
        for device in gpus:
            stack.enter_context(_runtime.writing(device))
        verdict = verdict or Verdict(checks, arrays)
        for name in (*arrays, *objects):
            store.own(name)
        for name, runs in arrays.items():
            if store.column(name).values.is_cpu:
                on_host.append(functools.partial(_put, store, name, runs._replace(values=_runtime.fetch(stored[name]))))
            else:
                _put(store, name, runs._replace(values=stored[name]), verdict.checks)
        on_host += [functools.partial(_put_objects, store, name, values) for name, values in objects.items()]

    Store.writes += 1
    if on_host or verdict.checks:
        # Only kernels that read pinned memory, and copies from a GPU, can still be using the host's.
        in_use = verdict.checks or any(
            not stored[name].is_cpu or homes.is_pinned(store.column(name).values) for name in arrays
        )
        events = [_runtime.record_event(device) for device in gpus if in_use]
        store.pending.append(PendingWrite(events, functools.partial(verdict.finish, on_host), bool(on_host)))
        for reader in list(store.readers):
            reader.refresh()
        store.settle(lambda write: False)
    return verdict


def _in_storage_dtype(name: str, runs: Runs, column: Column) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Convert the values. For those on a GPU, also return whether any was lost or heavily clipped, and where."""
    values, dtype, storage_dtype = runs.values, column.dtype, column.values.dtype
    if not values.is_cuda or not len(values):
        with naming_samples(lambda index: None):
            values = casts.cast(values, dtype, name, "dtype", runs.sample_finder())
            stored, clipped = casts.to_storage(values, storage_dtype, name, runs.sample_finder())
            if clipped:
                casts.check_clipping(name, [values.cpu()], *runs.by_sample())
        return stored, None
    values, lost = casts.converted(values, dtype)
    if is_pcm(storage_dtype, dtype):
        sizes = _runtime.send(runs.by_sample()[0], values.device)
        _, is_heavy = casts.clipping([values], sizes.cumsum(0))
        values, lost_too, _ = casts.to_pcm(values)
        lost_too = lost_too | is_heavy.repeat_interleave(sizes, output_size=len(values))
    else:
        values, lost_too = casts.converted(values, storage_dtype)  # type: ignore[assignment]
    if not (masks := [each for each in (lost, lost_too) if each is not None]):
        return values, None
    any_lost, first = functools.reduce(torch.logical_or, masks).byte().max(0)
    return values, torch.stack([any_lost.long(), first])


@torch.inference_mode()  # Only there may a field that was made in inference mode be changed.
def _put(store: Store, name: str, runs: Runs, checks: Sequence[torch.Tensor] = ()) -> None:
    column = store.column(name).tensor
    device, total = column.device, len(runs.values)
    if not total:
        return
    if column.is_cuda:
        _runtime.keep_for_current_stream([column], device)
    # The widest step that every run is made of, so that there are as few indices as possible.
    unit = int(np.gcd.reduce(np.concatenate([runs.starts, runs.counts, [len(column)]])))
    starts, counts = runs.starts // unit, runs.counts // unit
    shifts, repeats = _runtime.send(np.stack([starts - counts.cumsum() + counts, counts]), device)
    steps = shifts.repeat_interleave(repeats, output_size=total // unit) + torch.arange(total // unit, device=device)
    target = as_bits(column).view(len(column) // unit, -1)
    values = as_bits(_runtime.move(runs.values, device).contiguous()).view(len(steps), -1)
    if checks:
        refused = torch.stack([check[0].to(device) for check in checks]).any()
        values = torch.where(refused, target.index_select(0, steps), values)
    target.index_copy_(0, steps, values)


def _put_objects(store: Store, name: str, values: Mapping[int, Any]) -> None:
    column: Any = store.objects[name]
    for index, value in values.items():
        column[index] = value
