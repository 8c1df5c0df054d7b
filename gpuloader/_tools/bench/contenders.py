"""The loaders that are compared, each used as its own documentation advises."""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.dlpack import from_dlpack

from gpuloader import _runtime
from gpuloader._dataset import GPUDataset
from gpuloader._loader import DataLoader
from gpuloader._order.sampled import draw_seed
from gpuloader._tools.bench.workloads import InMemory

Order = tuple[torch.Tensor, ...]
"""An epoch's batches of indices."""


class Unsuited(Exception):
    """Why a contender is skipped."""


class Contender:
    """Iterating gives one shuffled epoch on the device. Seeding `generator` alike gives all the same order."""

    name: str

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        self.corpus, self.batch_size, self.device = corpus, batch_size, device
        self.generator = torch.Generator()
        self.nbytes = corpus.nbytes
        """What it keeps the dataset in."""

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        raise NotImplementedError

    def order(self) -> Order:
        """The batches of indices that torch's loader would draw."""
        draw_seed(self.generator)
        return tuple(torch.randperm(len(self.corpus), generator=self.generator).split(self.batch_size))


class Ours(Contender):
    name = "gpuloader"

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        super().__init__(corpus, batch_size, device)
        data = GPUDataset(corpus.samples, corpus.fields, device=device, progress=False)
        self._loader = DataLoader(data, batch_size, shuffle=True, generator=self.generator, crop=corpus.crop)
        self.nbytes = data.nbytes

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return iter(self._loader)  # type: ignore[no-any-return]


class Torch(Contender):
    """torch's loader, pinned on a GPU, followed by the copy to the device that a training loop would make."""

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device, workers: int = 0) -> None:
        super().__init__(corpus, batch_size, device)
        self.name, self.workers = f"torch, {workers} workers", workers
        self._loader = torch.utils.data.DataLoader(
            corpus,
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=corpus.collate,
            pin_memory=_runtime.is_cuda(device),
            generator=self.generator,
            persistent_workers=workers > 0,
        )

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for batch in self._loader:
            if self.device.type != "cpu":
                for name, value in batch.items():
                    if torch.is_tensor(value) and not name.endswith("_lengths"):
                        batch[name] = value.to(self.device, non_blocking=True)
            yield batch


class _Peer(Contender):
    """Pads the sequences in a way of its own. Everything else is stacked once, and indexed for each batch."""

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        super().__init__(corpus, batch_size, device)
        if corpus.crop or any(isinstance(field.axis, tuple) for field in corpus.fields.values()):
            raise Unsuited("it is set up for whole samples with one ragged axis")
        columns = {name: [sample[name] for sample in corpus.samples] for name in corpus.samples[0]}
        self.axes = {name: field.axis for name, field in corpus.fields.items() if isinstance(field.axis, int)}
        self.sequences = {name: columns.pop(name) for name in self.axes}
        self.pads: dict[str, Any] = {name: corpus.fields[name].pad_value or 0 for name in self.axes}
        self.lengths = {
            name: torch.tensor([tensor.shape[axis] for tensor in self.sequences[name]])
            for name, axis in self.axes.items()
        }
        numeric = [name for name, values in columns.items() if isinstance(values[0], torch.Tensor | int)]
        self._stacked = {name: torch.stack([*map(torch.as_tensor, columns.pop(name))]) for name in numeric}
        self._held = {name: self._stacked.pop(name) for name in numeric if name.endswith("_lengths")}
        self._stacked = {name: values.to(device) for name, values in self._stacked.items()}
        self._held |= {f"{name}_lengths": n for name, n in self.lengths.items() if not corpus.fields[name].aligned_with}
        self._objects = columns

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        order = moved = self.order()
        if self.device.type != "cpu":  # One copy for the whole epoch.
            moved = _runtime.move(torch.cat(order), self.device).split(self.batch_size)
        for indices, on_device, batch in zip(order, moved, self.padded(order, moved), strict=True):
            if self._stacked:
                batch.update({name: values.index_select(0, on_device) for name, values in self._stacked.items()})
            batch.update({name: values.index_select(0, indices) for name, values in self._held.items()})
            batch.update(
                {name: [values[index] for index in indices.tolist()] for name, values in self._objects.items()}
            )
            yield batch

    def padded(self, order: Order, moved: Order) -> Iterator[dict[str, Any]]:
        """`moved` is `order` on the device."""
        raise NotImplementedError


class PadSequence(_Peer):
    """Tensors kept on the device, time first as `pad_sequence` wants. Its output is left as a transposed view."""

    name = "pad_sequence"

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        super().__init__(corpus, batch_size, device)
        self._tensors = {
            name: [tensor.movedim(axis, 0).contiguous().to(device) for tensor in self.sequences[name]]
            for name, axis in self.axes.items()
        }

    def padded(self, order: Order, moved: Order) -> Iterator[dict[str, Any]]:
        for indices in map(torch.Tensor.tolist, order):
            yield {
                name: pad_sequence([tensors[index] for index in indices], True, self.pads[name]).movedim(
                    1, 1 + self.axes[name] % tensors[0].ndim
                )
                for name, tensors in self._tensors.items()
            }


class PrePadded(_Peer):
    """One tensor for each field, padded to the longest sample of all, and narrowed to each batch's longest."""

    name = "pre-padded"

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        super().__init__(corpus, batch_size, device)
        self._tensors = {}
        for name, tensors in self.sequences.items():
            axis, shape = self.axes[name] % tensors[0].ndim, list(tensors[0].shape)
            shape[axis] = int(self.lengths[name].max())
            if (nbytes := len(tensors) * torch.Size(shape).numel() * tensors[0].itemsize) > 10 * corpus.nbytes + 10**8:
                raise Unsuited(f"padding {name!r} to its longest sample would take {nbytes:,} bytes")
            whole = tensors[0].new_full((len(tensors), *shape), self.pads[name])
            for row, tensor in zip(whole, tensors, strict=True):
                row.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
            self._tensors[name] = whole.to(device), 1 + axis
            self.nbytes += whole.nbytes - sum(tensor.nbytes for tensor in tensors)

    def padded(self, order: Order, moved: Order) -> Iterator[dict[str, Any]]:
        for indices, on_device in zip(order, moved, strict=True):
            yield {
                name: whole.narrow(axis, 0, int(self.lengths[name][indices].max())).index_select(0, on_device)
                for name, (whole, axis) in self._tensors.items()
            }


class Dali(_Peer):
    """An external source that does not copy, then `fn.pad`, with DALI's own prefetching and no copy out."""

    name = "DALI"

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
            raise Unsuited("it is not installed; the package is nvidia-dali-cuda130")
        if not (device.type == "cpu" or _runtime.is_cuda(device)):
            raise Unsuited("it runs on the CPU and on CUDA")
        super().__init__(corpus, batch_size, device)
        if not self.axes or any(
            each[0].dtype not in _DALI_DTYPES or 0 in self.lengths[name] for name, each in self.sequences.items()
        ):
            raise Unsuited("it is set up for sequences that are not empty, of float32, int32 or int64")
        from nvidia import dali

        self._batches: Iterator[list[int]] = iter(())
        arrays = [[tensor.numpy() for tensor in tensors] for tensors in self.sequences.values()]

        def feed() -> list[list[Any]]:
            indices = next(self._batches)
            return [[each[index] for index in indices] for each in arrays]

        self._pipeline = dali.Pipeline(batch_size, torch.get_num_threads(), device.index)
        with self._pipeline:
            inputs = dali.fn.external_source(source=feed, num_outputs=len(arrays), no_copy=True)
            self._pipeline.set_outputs(
                *(
                    dali.fn.pad(each if device.type == "cpu" else each.gpu(), fill_value=float(pad))
                    for each, pad in zip(inputs, self.pads.values(), strict=True)
                )
            )
        self._pipeline.build()

    def padded(self, order: Order, moved: Order) -> Iterator[dict[str, Any]]:
        self._batches = map(torch.Tensor.tolist, order)
        # With no stream, DALI would make the host wait for each batch.
        stream = [_runtime.current_stream(self.device)] if _runtime.is_cuda(self.device) else []
        try:
            while True:
                outputs = zip(self.axes, self._pipeline.run(*stream), strict=True)
                yield {name: from_dlpack(output.as_tensor()) for name, output in outputs}
        except StopIteration:
            self._pipeline.reset()


_DALI_DTYPES = (torch.float32, torch.int32, torch.int64)
PEERS = (PadSequence, PrePadded, Dali)


class CopyLimit(Contender):
    """No loader: a contiguous copy of as many bytes as each batch has, from cold memory into a warm buffer."""

    name = "plain copy"

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device, sizes: list[int]) -> None:
        super().__init__(corpus, batch_size, device)
        self.nbytes = max(corpus.nbytes, *sizes)
        source = torch.ones(self.nbytes // 4 + 1, device=device)
        out = torch.empty(max(sizes) // 4, device=device)
        self._copies, start = [], 0
        for count in (size // 4 for size in sizes):
            start = 0 if start + count > len(source) else start
            self._copies.append((out[:count], source[start : start + count]))
            start += count + -count % 16

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for out, source in self._copies:
            yield {"bytes": out.copy_(source)}
