"""A sequence field of a batch, with its layout and its real steps, and putting results in its place."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import PLAIN, Batch, Layout, Traits, TupleBatch, batch_class
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.program import BatchInfo
from gpuloader._kernels.description import ROWS, TOTAL, WIDTH, size_at, windows_of
from gpuloader._pipeline.transforming import Seen, warn_once
from gpuloader._schema.outputs import layout_of
from gpuloader._schema.spec import RAGGED, Spec
from gpuloader._schema.structure import BARE_NAME
from gpuloader._types import Ints
from gpuloader.transforms._place import Place, locate, with_value


class SequenceField(Place):
    """A field of floats with one ragged axis.

    Attributes:
        lead: Each sample's left padding, if its length does not tell.
    """

    def __init__(self, batch: Any, field: str | int, transform: str, owned: bool, axis: int | None = None) -> None:
        """Until the user's code has had the batch it is `owned`. `axis` is the user's word for the time axis."""
        super().__init__(batch, field, transform)
        tensor = batch if self._holder is None else self._holder[self._key]
        seen = self.context.latest(self.name, tensor) if self.context and self.context.seen else None
        self._rows = None
        if self._info and self.stored and self.spec and self.spec.in_rows:
            self._rows = _Rows(tensor, self.name, self.spec, self._info, self.stored)
            tensor, seen = self._rows.packed(), None
        self.layout = Layout(None, 0) if self._rows else self._layout(tensor, seen, axis)
        self.lengths, self.lead = self._lengths(seen, owned)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise DataError(f"{transform} needs floats, but field {field!r} is {getattr(tensor, 'dtype', 'a list')}")
        self.tensor = tensor
        if not owned and axis is None and not self._rows and not torch.compiler.is_compiling():
            self._refuse_moved_axes(seen)
        self.step_shape = tuple(size for axis, size in enumerate(tensor.shape) if axis not in self.layout[:2])

    @property
    def is_copy(self) -> bool:
        """Whether `tensor` is not the batch's own, so that changing it in place is not enough."""
        return self._rows is not None

    def host_lengths(self) -> Ints:
        """This waits for the GPU if the lengths are there and the user's code has had them. They are checked."""
        if isinstance(self.lengths, torch.Tensor) and self.lengths.is_floating_point():
            raise DataError(
                f"{self._transform}: the lengths of {self.name!r} are {self.lengths.dtype}. Give numbers of steps, as "
                "integers. If they are shares of the padded length, multiply by that and round."
            )
        lengths = self.lengths if isinstance(self.lengths, np.ndarray) else self.lengths.cpu().long().numpy()
        batch_axis, width = self.layout.batch_axis, self.tensor.shape[self.layout.time_axis or 0]
        if batch_axis is None:
            fits = lengths.ndim == 1 and lengths.sum() == width
        else:
            fits = lengths.shape == (self.tensor.shape[batch_axis],) and lengths.max(initial=0) <= width
        if not fits or lengths.min(initial=0) < 0:
            raise DataError(
                f"{self._transform}: field {self.name!r} has shape {list(self.tensor.shape)}, which does not fit its "
                f"lengths, {np.array2string(lengths, threshold=8)}. A transform that changes one must change both."
            )
        return lengths

    def refuse_capture(self) -> None:
        if self.tensor.is_cuda and not torch.compiler.is_compiling() and _runtime.is_capturing():
            raise RuntimeError(
                f"a transform of field {self.name!r} ran while a CUDA graph was being captured, so every replay would "
                "use this batch's lengths and masks. Run it before the capture, as the loader's transform."
            )

    def followers(self) -> list[str]:
        """Inside a loader, the batch's other fields whose steps go with this one's."""
        if not self._info or self.spec is None:
            return []
        schema, leader = self._info.program.schema, self.spec.aligned_with or self.stored
        together = (name for name in schema.gathered if (schema.specs[name].aligned_with or name) == leader)
        return sorted(name for name in together if name != self.stored)

    # ---- Results. Each is a new batch, and the one given stays as it was. ----

    def replaced(self, tensor: torch.Tensor) -> Any:
        return with_value(self._batch, self._holder, self._key, self._rows.holding(tensor) if self._rows else tensor)

    def resized(self, tensor: torch.Tensor, lengths: Ints) -> Any:
        """With other lengths too, in every output that tells them."""
        self._refuse_rows()
        flush = self.layout._replace(lengths=None)  # Padded on the left, the new one reaches the right edge.
        self._note(self.name, self.tensor, flush if self.lead is None else self.layout, self.host_lengths())
        self._note(self.name, tensor, flush, lengths)
        return self.described(self.replaced(tensor), self.layout, tensor, lengths)

    def beside(self, name: str, tensor: torch.Tensor, time_axis: int, lengths: Ints, stored_as: Field) -> Any:
        """With a new sequence, padded on the right, and its held lengths. They replace any of those names."""
        batch, layout = self._batch, Layout(0, time_axis, lengths=f"{name}_lengths")
        if self._holder is not None and name in batch.keys():  # noqa: SIM118
            batch = Place(batch, name, self._transform).described(batch, layout, tensor, lengths)
        self._note(name, tensor, layout, lengths, stored_as)
        if isinstance(batch, Batch | TupleBatch):
            items, traits = dict(batch._items()), batch._traits
        else:
            items, traits = {BARE_NAME: batch} if self._holder is None else dict(batch), Traits()
        items |= {name: tensor, layout.lengths: (held := torch.from_numpy(lengths.copy()))}
        if self.context is not None:
            self.context.held[id(held)] = held
        layouts = (*(each for each in traits.layouts if each[0] != name), (name, layout))
        traits = Traits((), traits.held - {name} | {layout.lengths}, layouts)
        if isinstance(batch, TupleBatch):
            return batch_class(TupleBatch, traits._replace(names=tuple(items)))(items.values())
        return batch_class(Batch, traits)(items)

    def _note(self, name: str, tensor: torch.Tensor, layout: Layout, lengths: Ints, field: Field | None = None) -> None:
        if self.context is not None:
            self.context.seen.append(Seen(name, weakref.ref(tensor), tensor.shape, layout, lengths, field))

    # ---- Finding it ----

    def _layout(self, tensor: Any, seen: Seen | None, axis: int | None) -> Layout:
        layout = self._holder._traits.layout(self._key) if isinstance(self._holder, Batch | TupleBatch) else PLAIN
        if layout.time_axis is None:
            layout = seen.layout if seen else PLAIN if self.spec is None else layout_of(self.spec)
        if axis is not None:
            if layout.batch_axis != 0:
                raise DataError(
                    f"{self._transform}: axis= is for a field with the batch axis first, but {self.name!r} is "
                    "time-major or packed. Drop axis, or give the field that your transform makes a name of its own."
                )
            if not -(rank := getattr(tensor, "ndim", 0) - 1) <= axis < rank:
                raise DataError(f"{self._transform}: axis={axis}, but a sample of {self.name!r} has {rank} axes")
            return layout._replace(time_axis=1 + axis % rank)
        if layout.time_axis is None and self._is_bare(getattr(tensor, "shape", ())) and self._name_of("lengths"):
            return Layout(0, tensor.ndim - 1)
        if layout.time_axis is None:
            raise DataError(
                f"{self._transform} needs {self.name!r} to be a sequence with one ragged axis. Give the dataset "
                f"fields={{{self.name!r}: Field(axis=...)}}, and use no collate_fn. If your own code made the field, "
                f"put '{self.name}_lengths' beside it, and pass axis= to SpecAugment and Normalize."
            )
        return layout

    @staticmethod
    def _is_bare(shape: Sequence[int]) -> bool:
        """Whether the shape alone tells that time is the last axis."""
        return len(shape) == 2

    def _refuse_moved_axes(self, seen: Seen | None) -> None:
        """The layout goes with the name, so a field that the user's code transposed would be read the wrong way."""
        shape, time_axis = self.tensor.shape, self.layout.time_axis or 0
        if seen is not None:
            before, width, lengths = list(seen.shape), seen.shape[seen.layout.time_axis or 0], seen.lengths
        elif self._info and self.spec and self.stored in self._info.program.schema.measured and not self.spec.packed:
            sequence = self._info.program.sequence_of[self.stored]
            count, width = (self._info.measures[0][at] for at in (size_at(0, TOTAL), size_at(sequence, WIDTH)))
            before = [count, *(width if size == RAGGED else size for size in self.spec.shape)]
            lengths = windows_of(self._info.measures, sequence).length
        else:
            return
        if shape[time_axis : time_axis + 1] == (width,) or _sizes(shape) != _sizes(before):
            return
        if (isinstance(self.lengths, np.ndarray) or self.lengths.is_cpu) and self.lengths.tolist() == lengths.tolist():
            raise DataError(
                f"{self._transform}: your transform moved the time axis of {self.name!r}, whose shape is now "
                f"{list(shape)}. Put the built-in one first, or pass axis= to SpecAugment and Normalize."
            )

    def _lengths(self, seen: Seen | None, owned: bool) -> tuple[torch.Tensor | Ints, Ints | None]:
        """Those in the batch win once the user may have changed them. Before, they may be on a GPU, or unwritten."""
        layout, info = self.layout, self._info
        stops_short = (seen.layout if seen else layout).lengths is False
        if not owned and not stops_short and (name := self._name_of("lengths")) is not None:
            holder, key = locate(self._batch, name, self._transform)
            return torch.as_tensor(holder[key], device=getattr(holder[key], "device", "cpu")), None
        if seen is not None and not stops_short:
            return seen.lengths, None
        if not info or self.stored not in info.program.schema.measured:
            fix = "" if stops_short else f", or add '{self.name}_lengths' to the outputs"
            raise DataError(
                f"{self._transform} cannot tell which steps of {self.name!r} are real; "
                f"run it as the loader's transform{fix}"
            )
        windows = windows_of(info.measures, info.program.sequence_of[self.stored])
        return windows.length.copy(), windows.lead if stops_short else None


class WaveformField(SequenceField):
    """One that may have a channel axis before its time axis, as a vocoder's output has."""

    def warn_unless_at(self, sample_rate: int | None, whose: str) -> None:
        """Only for a batch that is `owned`, since the user's code may resample."""
        own = self._info.program.schema.sample_rates.get(self.stored or "") if self._info else None
        if own and sample_rate and own != sample_rate:
            warn_once(
                f"{self._transform}: field {self.name!r} was recorded at {own:,} Hz, but {whose} is {sample_rate:,}. "
                "Make them agree, as with read(..., sample_rate=...)."
            )

    @staticmethod
    def _is_bare(shape: Sequence[int]) -> bool:
        return len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)


class _Rows:
    """A field in rows. Transforms see its real steps packed, `[total, ...]`."""

    def __init__(self, tensor: Any, name: str, spec: Spec, info: BatchInfo, stored: str) -> None:
        sequence = info.program.sequence_of[stored]
        windows, self._tensor, self._time_axis = windows_of(info.measures, sequence), tensor, 1 + spec.axes[0]
        shape = [info.measures[0][size_at(sequence, size)] for size in (ROWS, WIDTH)]
        if tensor.ndim <= self._time_axis or [len(tensor), tensor.shape[self._time_axis]] != shape:
            raise DataError(f"field {name!r} is in rows, and a transform changed their shape. Put built-in ones first.")
        steps = (windows.place - windows.position).repeat(windows.length) + np.arange(windows.length.sum())
        self._real = tuple(_runtime.send(np.stack(np.divmod(steps, shape[1])), tensor.device))

    def packed(self) -> Any:
        return self._tensor.movedim(self._time_axis, 1)[self._real]

    def holding(self, packed: torch.Tensor) -> Any:
        rows = self._tensor.clone()
        rows.movedim(self._time_axis, 1).index_put_(self._real, packed)
        return rows


def _sizes(shape: Sequence[int]) -> list[int]:
    return sorted(size for size in shape if size != 1)
