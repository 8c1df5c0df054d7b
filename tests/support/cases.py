"""Random datasets with random options, each with the batch that the oracle makes of it."""

import dataclasses

import numpy as np
import torch
from hypothesis import strategies as st

from gpuloader import Field
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Rows, Shaping
from gpuloader._order.plan import Pieces
from tests.support import oracle

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64]
FLOATS = [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.float32, torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]


@dataclasses.dataclass
class Case:
    samples: list = dataclasses.field(repr=False)
    fields: dict
    indices: list
    expected: dict = dataclasses.field(repr=False)


def random_bits(rng, shape, dtype):
    """Every bit pattern, NaNs and subnormals included."""
    count = int(np.prod(shape)) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = rng.integers(0, 2 if dtype == torch.bool else 256, count, dtype=np.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(shape)


def _values(rng, shape, dtype, storage):
    if storage is None:
        return random_bits(rng, shape, dtype)
    narrow = random_bits(rng, shape, storage)
    if dtype.is_floating_point and storage == torch.int16:
        return (narrow.double() / 32768).to(dtype)
    if dtype.is_floating_point:  # A cast may change a NaN's payload.
        wide = narrow.to(dtype)
        return torch.where(wide.isnan(), 0, wide)
    return (narrow if dtype.is_signed or not storage.is_signed else narrow.clamp(min=0)).to(dtype)


@st.composite
def _dtypes(draw):
    dtype = draw(st.sampled_from(DTYPES))
    family = INTEGERS if dtype in INTEGERS else FLOATS if dtype in FLOATS else []
    narrower = [each for each in family if each.itemsize < dtype.itemsize]
    narrower += [torch.int16] * (dtype in (torch.float32, torch.float64))
    storage = draw(st.none() | st.sampled_from(narrower)) if narrower else None
    pads = [0, 1]
    if dtype.is_complex:
        pads += [2 - 3j]
    elif dtype.is_floating_point:
        pads += [-12.0, -0.0, float("-inf")]
    elif dtype != torch.bool:
        pads += [torch.iinfo(dtype).max, torch.iinfo(dtype).min, 100]
    return dtype, storage, draw(st.sampled_from(pads))


class _Builder:
    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(draw(st.integers(0, 2**16)))
        self.count = draw(st.integers(1, 6))
        self.indices = draw(st.lists(st.integers(0, self.count - 1), min_size=1, max_size=7))
        self.columns, self.fields, self.padded, self.added = {}, {}, {}, {}

    def column(self, name, shape, sizes, **options):
        """Add a field whose sample `i` has `sizes[axis][i]` on each ragged axis. Returns the batch's samples."""
        dtype, storage, pad = self.draw(_dtypes())
        shapes = [[int(sizes[a][i]) if a in sizes else n for a, n in enumerate(shape)] for i in range(self.count)]
        self.columns[name] = [_values(self.rng, each, dtype, storage) for each in shapes]
        self.fields[name] = Field(storage_dtype=storage, **({"pad_value": pad, **options} if sizes else {}))
        return [self.columns[name][index] for index in self.indices], pad

    def shape(self, least):
        return self.draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 0]), min_size=least, max_size=4 if least else 3))

    def lengths(self, longest):
        return self.rng.integers(0, longest + 1, self.count)

    def padding(self, sizes):
        """Options for the padded length, and what it then is on each axis."""
        longest = [int(max(each[self.indices])) for each in sizes]
        choice = self.draw(st.sampled_from(["longest", "multiple", "fixed"]))
        if choice == "multiple":
            multiple = self.draw(st.integers(1, 9))
            return {"pad_to_multiple": multiple}, [-(-each // multiple) * multiple for each in longest]
        if choice == "fixed":
            fixed = int(max(map(max, sizes))) + self.draw(st.integers(1, 3))
            return {"pad_to": fixed}, [fixed] * len(sizes)
        return {}, longest

    def fixed(self, name):
        self.padded[name] = oracle.pad(self.column(name, self.shape(0), {})[0], axes=())

    def two_axes(self, name):
        shape, left = self.shape(2), self.draw(st.booleans())
        axes = tuple(sorted(self.draw(st.permutations(range(len(shape))))[:2]))
        sizes = [self.lengths(7), self.lengths(19)]
        options, padded = self.padding(sizes)
        side = "left" if left else "right"
        chosen, pad = self.column(name, shape, dict(zip(axes, sizes, strict=True)), axis=axes, pad_side=side, **options)
        self.padded[name] = oracle.pad(chosen, axes, pad, sizes=padded, left=left)
        self.added[f"{name}_lengths"] = torch.from_numpy(np.stack(sizes, axis=1)[self.indices])

    def sequence(self, name):
        lengths, left = self.lengths(self.draw(st.sampled_from([3, 20, 70]))), self.draw(st.booleans())
        options, (width,) = self.padding([lengths])
        leads = [width - int(length) if left else 0 for length in lengths[self.indices]]
        self.one_axis(name, lengths, lengths, width, leads, pad_side="left" if left else "right", **options)
        if self.draw(st.booleans()):
            rate = self.draw(st.sampled_from([1, 2, 5]))
            slack = self.rng.integers(-2 * rate, 2 * rate + 1, self.count) if rate > 1 else 0
            own = np.maximum(lengths * rate + slack, 0)
            kept, leads = np.minimum(own, lengths * rate), [lead * rate for lead in leads]
            self.one_axis(f"{name}_aligned", own, kept, width * rate, leads, aligned_with=name, rate=rate, lengths=True)

    def one_axis(self, name, stored, kept, width, leads, **options):
        if "aligned_with" in options and self.draw(st.booleans()):
            return self.packed(name, stored, kept, **options)
        shape, batch_first, mask = self.shape(1), self.draw(st.booleans()), self.draw(st.booleans())
        axis = self.draw(st.integers(0, len(shape) - 1))
        declared = axis - len(shape) * self.draw(st.booleans())
        chosen, pad = self.column(
            name, shape, {axis: stored}, axis=declared, batch_first=batch_first, mask=mask, **options
        )
        lengths = kept[self.indices].tolist()
        chosen = [tensor.narrow(axis, 0, length) for tensor, length in zip(chosen, lengths, strict=True)]
        self.padded[name] = oracle.pad(chosen, (axis,), pad, sizes=[width], leads=leads, batch_first=batch_first)
        self.added[f"{name}_lengths"] = torch.tensor(lengths, device="cpu")
        if mask:
            real = [torch.ones(length, dtype=torch.bool, device="cpu") for length in lengths]
            self.added[f"{name}_mask"] = oracle.pad(real, sizes=[width], leads=leads)

    def packed(self, name, stored=None, kept=None, **options):
        if stored is None:
            stored = kept = self.lengths(40)
        shape = self.shape(1)
        axis = self.draw(st.integers(0, len(shape) - 1))
        chosen, _ = self.column(name, shape, {axis: stored}, axis=axis, layout="packed", pad_value=None, **options)
        lengths = kept[self.indices].tolist()
        chosen = [tensor.narrow(axis, 0, length) for tensor, length in zip(chosen, lengths, strict=True)]
        self.padded[name] = oracle.pack(chosen, axis)
        self.added[f"{name}_lengths"] = torch.tensor(lengths, device="cpu")
        self.added[f"{name}_cu_seqlens"] = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32, device="cpu")
        self.added[f"{name}_max_length"] = max(lengths)


@st.composite
def cases(draw):
    builder = _Builder(draw)
    kinds = st.sampled_from([builder.sequence, builder.sequence, builder.two_axes, builder.fixed, builder.packed])
    for number, add in enumerate(draw(st.lists(kinds, min_size=1, max_size=3))):
        add(f"f{number}")
    samples = [{name: column[index] for name, column in builder.columns.items()} for index in range(builder.count)]
    return Case(samples, builder.fields, builder.indices, builder.padded | builder.added)


@st.composite
def row_cases(draw):
    """A case, and the request that gathers it in rows. In half of the cases, the rows take pieces of the samples."""
    builder = _Builder(draw)
    lengths, indices = builder.lengths(draw(st.sampled_from([2, 20, 300]))), builder.indices
    length, fewest = max(1, int(lengths.max()) * draw(st.integers(1, 3))), draw(st.integers(0, len(indices)))
    wholes, pieces = lengths[indices], None
    starts, leaders = [0] * len(indices), wholes.tolist()
    if draw(st.booleans()):
        first = builder.rng.integers(wholes + 1)
        pieces = Pieces(np.array(indices), first, builder.rng.integers(wholes - first + 1), wholes)
        starts, leaders = first.tolist(), pieces.lengths.tolist()
    expected = {}
    for name, rate in {"x": 1, "y": draw(st.sampled_from([1, 3]))}.items():
        shape, follows = builder.shape(1), {"aligned_with": "x", "rate": rate} if name == "y" else {}
        axis = draw(st.integers(0, len(shape) - 1))
        stored = np.maximum(lengths * rate + (builder.rng.integers(-4, 5, len(lengths)) if rate > 1 else 0), 0)
        chosen, pad = builder.column(name, shape, {axis: stored}, axis=axis, mask=True, **follows)
        chosen = [
            each.movedim(axis, 0)[start * rate : (start + n) * rate].movedim(0, axis)
            for each, start, n in zip(chosen, starts, leaders, strict=True)
        ]
        made = oracle.rows(chosen, axis, length, pad, fewest=fewest, leaders=leaders, rate=rate)
        expected |= {name: made.pop("values"), f"{name}_mask": made.pop("mask")}
        expected |= {} if follows else {f"x_{kind}": value for kind, value in made.items()}
    bounds, spare = expected["x_cu_seqlens"], draw(st.sampled_from([0, 1, 200]))
    expected["x_cu_seqlens"] = torch.cat([bounds, bounds[-1:].expand(spare)])
    expected["x_max_length"] = length if fewest else expected["x_max_length"]
    expected["x_lengths"] = torch.tensor(leaders, device="cpu")
    builder.sequence("other")
    builder.fields["other"] = dataclasses.replace(builder.fields["other"], aligned_with=False)
    samples = [{name: column[index] for name, column in builder.columns.items()} for index in range(builder.count)]
    case = Case(samples, builder.fields, indices, expected | builder.padded | builder.added)
    return case, Request(Shaping(rows=Rows("x", length, len(bounds) - 1 + spare, fewest)), pieces=pieces)


def in_rows(datasets, indices, request):
    """The batch of any indices, where a loader would plan its own. Its outputs are in order of their names."""
    gatherer = Gatherer([data._stored for data in datasets if len(data)])
    return dict(sorted(gatherer.batch(np.array(indices), request)[0].items()))
