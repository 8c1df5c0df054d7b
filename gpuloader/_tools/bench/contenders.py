"""The loaders that are compared, each used as its own documentation advises.

A function sets each loader up. If the loader cannot serve a corpus, that raises NotImplementedError with the reason.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from gpuloader import DataLoader, GPUDataset, _runtime
from gpuloader._tools.bench import augmentation
from gpuloader._tools.bench.audio_collate import Collate
from gpuloader._tools.bench.workloads import InMemory, Sample

Order = tuple[torch.Tensor, ...]
"""An epoch's batches of indices."""


@dataclasses.dataclass
class Contender:
    """A loader that is ready to be timed. Iterating gives one shuffled epoch on the device."""

    epoch: Callable[[], Iterable[Sample]]
    nbytes: int
    """The memory that holds the dataset."""
    generator: torch.Generator = dataclasses.field(default_factory=torch.Generator)
    """Contenders whose generators are seeded alike give the same order."""
    note: str | None = None
    """A line for the report, if this loader's work differs from the others'."""

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.epoch())


def shuffled(samples: int, batch_size: int, generator: torch.Generator) -> Order:
    """Draw the batches of indices that torch's loader would, which first draws a seed for its workers."""
    torch.empty((), dtype=torch.int64).random_(generator=generator)
    return tuple(torch.randperm(samples, generator=generator).split(batch_size))


def ours(corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    data, generator = GPUDataset(corpus.samples, corpus.fields, device=device, progress=False), torch.Generator()
    transform, note = augmentation.transform() if corpus.augmented else None, None
    if corpus.chain:
        transform = corpus.chain.transforms(corpus.column("audio"), device)
        note = "gpuloader stores 16 bits, and delivers waveforms too. Peers store float32, and deliver mels."
    loader = DataLoader(data, batch_size, shuffle=True, generator=generator, crop=corpus.crop, transform=transform)
    return Contender(lambda: loader, data.nbytes, generator, note)


def torch_loader(corpus: InMemory, batch_size: int, device: torch.device, workers: int = 0) -> Contender:
    """Set up torch's loader, pinned on a GPU, and followed by the copy to the device that a training loop makes."""
    to_mels = corpus.chain and Collate(corpus.chain, corpus.column("audio"))
    loader = torch.utils.data.DataLoader(
        corpus,
        batch_size,
        shuffle=True,
        num_workers=workers,
        collate_fn=to_mels or corpus.collate,
        pin_memory=_runtime.is_cuda(device),
        generator=(generator := torch.Generator()),
        persistent_workers=workers > 0,
    )

    def epoch() -> Iterator[Sample]:
        for batch in loader:
            if device.type != "cpu":
                for name, value in batch.items():
                    if torch.is_tensor(value) and not name.endswith("_lengths"):
                        batch[name] = value.to(device, non_blocking=True)
            yield batch

    return Contender(epoch, corpus.nbytes, generator, to_mels.note if to_mels else None)


def pad_values(corpus: InMemory, *, can_crop: bool = False) -> dict[str, Any]:
    """Return each sequence's pad value, or refuse a corpus that needs more than the peer can do."""
    if (corpus.crop and not can_crop) or any(isinstance(field.axis, tuple) for field in corpus.fields.values()):
        raise NotImplementedError(f"it is set up for {'' if can_crop else 'whole '}samples with one ragged axis")
    return {name: corpus.fields[name].pad_value or 0 for name in corpus.axes}


def padding_peer(
    corpus: InMemory,
    batch_size: int,
    device: torch.device,
    padded: Callable[[Order, Order], Iterator[Sample]],
    nbytes: int,
) -> Contender:
    """Make a peer of `padded`, which gets the order on the host and on the device, and yields the sequences.

    Every other field is stacked once, and indexed for each batch.
    """
    fields = corpus.fields
    fixed = [name for name, field in fields.items() if field.axis is None]
    stacked = {name: torch.stack([*map(torch.as_tensor, corpus.column(name))]) for name in fixed}
    on_device = {name: values.to(device) for name, values in stacked.items() if not name.endswith("_lengths")}
    on_host = {f"{name}_lengths": corpus.lengths_of(name) for name in corpus.axes if not fields[name].aligned_with}
    on_host |= {name: values for name, values in stacked.items() if name not in on_device}
    for name, window in (corpus.crop or {}).items():
        on_host[f"{name}_lengths"].clamp_(max=window)
    objects = {name: corpus.column(name) for name in corpus[0] if name not in corpus.fields}
    generator = torch.Generator()

    def epoch() -> Iterator[Sample]:
        order = moved = shuffled(len(corpus), batch_size, generator)
        if device.type != "cpu":  # One copy for the whole epoch.
            moved = _runtime.move(torch.cat(order), device).split(batch_size)
        for indices, selected, batch in zip(order, moved, padded(order, moved), strict=True):
            for name, values in on_device.items():
                batch[name] = values.index_select(0, selected)
            for name, values in on_host.items():
                batch[name] = values.index_select(0, indices)
            for name, items in objects.items():
                batch[name] = [items[index] for index in indices.tolist()]
            if corpus.augmented:
                augmentation.whole_batch(batch["x"], batch["x_lengths"])
            yield batch

    return Contender(epoch, nbytes, generator)


def device_tensors(corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Keep tensors on the device, time first as `pad_sequence` wants. Its output is left as a transposed view."""
    pads, axes = pad_values(corpus), corpus.axes
    kept = {
        name: [each.movedim(axes[name], 0).contiguous().to(device) for each in corpus.column(name)] for name in axes
    }

    def padded(order: Order, moved: Order) -> Iterator[Sample]:
        for indices in map(torch.Tensor.tolist, order):
            yield {
                name: pad_sequence([tensors[index] for index in indices], True, pads[name]).movedim(1, 1 + axes[name])
                for name, tensors in kept.items()
            }

    return padding_peer(corpus, batch_size, device, padded, corpus.nbytes)


def pre_padded(corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Keep one tensor for each field, padded to the longest sample of all, and narrow it to each batch's longest."""
    pads, axes, total = pad_values(corpus), corpus.axes, corpus.nbytes
    kept, lengths = {}, {name: corpus.lengths_of(name) for name in axes}
    for name, axis in axes.items():
        tensors, shape = corpus.column(name), list(corpus[0][name].shape)
        shape[axis] = int(lengths[name].max())
        if (nbytes := len(tensors) * torch.Size(shape).numel() * tensors[0].itemsize) > 10 * corpus.nbytes + 10**8:
            raise NotImplementedError(f"padding {name!r} to its longest sample would take {nbytes:,} bytes")
        whole = tensors[0].new_full((len(tensors), *shape), pads[name])
        for slot, tensor in zip(whole, tensors, strict=True):
            slot.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
        kept[name] = whole.to(device)
        total += nbytes - sum(tensor.nbytes for tensor in tensors)

    def padded(order: Order, moved: Order) -> Iterator[Sample]:
        for indices, selected in zip(order, moved, strict=True):
            yield {
                name: whole.narrow(1 + axes[name], 0, int(lengths[name][indices].max())).index_select(0, selected)
                for name, whole in kept.items()
            }

    return padding_peer(corpus, batch_size, device, padded, total)


def flat_values(corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Keep each sequence's samples end to end, time first. A batch is windows on those, with the excess filled.

    Starts and widths are worked out once for an epoch, and aligned fields use their leader's, and its mask. As with
    `pad_sequence`, the output is left as a transposed view.
    """
    pads, axes = pad_values(corpus, can_crop=True), corpus.axes
    lengths = {name: corpus.lengths_of(name) for name in axes}
    leaders = {name: str(corpus.fields[name].aligned_with or name) for name in axes}
    rates = {name: corpus.fields[name].rate or 1 for name in axes}
    crops = corpus.crop or {}
    widest = {leader: crops.get(leader) or int(lengths[leader].max()) for leader in leaders.values()}
    offsets = {leader: lengths[leader].cumsum(0) - lengths[leader] for leader in widest}
    # The window that starts `length` before the first True is the mask for that length, with nothing to compare.
    edges = {leader: torch.arange(2 * width, device=device) >= width for leader, width in widest.items()}
    nbytes = corpus.nbytes + sum(each.nbytes for each in offsets.values())
    flat = {}
    for name, axis in axes.items():
        tensors = [each.movedim(axis, 0) for each in corpus.column(name)]
        # Room for the last sample's window.
        spare = tensors[0].new_zeros((widest[leaders[name]] * rates[name], *tensors[0].shape[1:]))
        values = torch.cat([*tensors, spare]).contiguous().to(device)
        flat[name] = values if rates[name] == 1 else values.unflatten(0, (-1, rates[name]))
        nbytes += spare.nbytes

    def places(leader: str, order: Order) -> Iterator[tuple[torch.Tensor, int, torch.Tensor | None]]:
        """Yield where each batch's windows start, how wide they are, and which steps are padding, if any are."""
        indices, size = torch.cat(order), len(order[0])
        starts, real = offsets[leader][indices], lengths[leader][indices]
        if window := crops.get(leader):
            starts += torch.randint(2**62, real.shape) % (real - window + 1).clamp(min=1)
            real, widths = real.clamp(max=window), [window] * len(order)
        else:
            widths = pad(real, (0, -len(real) % size)).view(-1, size).amax(1).tolist()
        ragged = int(real.min()) < widest[leader]
        moved = _runtime.move(torch.stack([starts, widest[leader] - real]), device)
        for firsts, marks, width in zip(moved[0].split(size), moved[1].split(size), widths, strict=True):
            yield firsts, width, _windows(edges[leader], marks, width) if ragged else None

    def padded(order: Order, moved: Order) -> Iterator[Sample]:
        epochs = {leader: places(leader, order) for leader in widest}
        for _ in order:
            batch, place = {}, {leader: next(epoch) for leader, epoch in epochs.items()}
            for name, values in flat.items():
                starts, width, padding = place[leaders[name]]
                out = _windows(values, starts, width)
                if padding is not None:
                    out.masked_fill_(padding if out.ndim == 2 else padding[(..., *[None] * (out.ndim - 2))], pads[name])
                out = out if rates[name] == 1 else out.flatten(1, 2)
                batch[name] = out.movedim(1, 1 + axes[name]) if axes[name] else out
            yield batch

    return padding_peer(corpus, batch_size, device, padded, nbytes)


def _windows(values: torch.Tensor, starts: torch.Tensor, width: int) -> torch.Tensor:
    """Copy `values[start : start + width]` for each start, in one operation."""
    (steps, *rest), strides = values.shape, values.stride()
    return values.as_strided((steps - width + 1, width, *rest), (strides[0], *strides)).index_select(0, starts)


def plain_copy(data_bytes: int, sizes: list[int], device: torch.device) -> Contender:
    """Set up the yardstick: a copy of as many bytes as each batch has, from cold memory into a warm buffer."""
    nbytes = max(data_bytes, *sizes)
    source, out = torch.ones(nbytes // 4 + 1, device=device), torch.empty(max(sizes) // 4, device=device)
    copies, start = [], 0
    for count in (size // 4 for size in sizes):
        start = 0 if start + count > len(source) else start
        copies.append((out[:count], source[start : start + count]))
        start += count + -count % 16
    return Contender(lambda: ({"bytes": target.copy_(values)} for target, values in copies), nbytes)
