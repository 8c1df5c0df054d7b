"""`unify`: the one rule for whether two pieces of a field agree, and for what they are together.

Samples that are read one by one, columns of Arrow or pandas, `map`'s results, saved parts and joined datasets all
meet here, through an `Outline`. So the same values get the same dtype and axes, or the same error, by every route.
"""

import enum
from typing import NamedTuple

import numpy as np
import torch

from gpuloader._dtypes import short_name, wider
from gpuloader._errors import BadSample
from gpuloader._field import Field
from gpuloader._ingest.axes import find_axes
from gpuloader._ingest.table import UNKNOWN, Arrays, Piece, empty_shape
from gpuloader._schema import leaves
from gpuloader._storage.column import Objects
from gpuloader._types import Ints


class Evidence(enum.IntEnum):
    """How much a value tells about its field, from least to most."""

    EMPTY_LIST = enum.auto()
    """Only that the field is not one number for each sample."""
    EMPTY_ARRAY = enum.auto()
    """Also that the field holds numbers. It tells no dtype, since `torch.tensor([])` is float32 by accident."""
    NO_ELEMENTS = enum.auto()
    """Also the number of axes."""
    PYTHON_INTS = enum.auto()
    """Also that the field is int64 or float64."""
    PYTHON_FLOATS = enum.auto()
    DTYPE = enum.auto()
    OBJECT = enum.auto()


class Example(NamedTuple):
    """What one sample has in a field."""

    sample: int
    evidence: Evidence
    dtype: torch.dtype = torch.int64
    shape: tuple[int, ...] = (0,)
    description: str = ""
    """What the value is, in words, if it is an object. Errors quote this description."""


def unify(name: str, earlier: Example, later: Example, *, converts: bool = False) -> Example:
    """Return the example that tells more about field `name`, if the other one fits it. Otherwise raise `BadSample`.

    With `converts`, the field has a `dtype` to which all numbers are converted, so their own may differ.
    """
    weak, strong = (earlier, later) if earlier.evidence < later.evidence else (later, earlier)
    is_promoted = weak.evidence is Evidence.PYTHON_INTS and strong.dtype == torch.float64
    if strong.evidence is Evidence.OBJECT:
        if weak.evidence not in (Evidence.OBJECT, Evidence.EMPTY_LIST):
            problem = f"found {strong.description}, but sample {weak.sample} has numbers there."
            fix = "Give every sample numbers (an empty array, if it is a sequence with nothing in it)"
            others = "remove the field from the source, or leave this sample out."
            raise BadSample(name, strong.sample, f"{problem} {fix}, {others}")
    elif weak.evidence <= Evidence.EMPTY_ARRAY:
        if not strong.shape:
            problem = f"found an empty sequence, but sample {strong.sample} is one number."
            raise BadSample(name, weak.sample, f"{problem} Give it a number.")
    elif len(later.shape) != len(earlier.shape):
        found = f"found shape {list(later.shape)}, with {len(later.shape)} axes"
        problem = f"{found}, but sample {earlier.sample} has {len(earlier.shape)}."
        raise BadSample(name, later.sample, f"{problem} Squeeze or unsqueeze so that all samples agree.")
    elif weak.dtype != strong.dtype and weak.evidence > Evidence.NO_ELEMENTS and not (converts or is_promoted):
        problem = f"found {short_name(later.dtype)}, but sample {earlier.sample} is {short_name(earlier.dtype)}."
        fix = f"Convert it, or convert them all with Field(dtype={wider(earlier.dtype, later.dtype)})."
        raise BadSample(name, later.sample, f"{problem} {fix}")
    return strong


class Outline:
    """All that the pieces of one field add up to, apart from their values: a dtype, and each sample's shape."""

    def __init__(self, name: str, field: Field) -> None:
        self.name, self.field, self.count = name, field, 0
        self.example = Example(0, Evidence.EMPTY_LIST)
        """The first of the samples that tell the most."""
        self._shapes: list[Ints] = []

    @property
    def holds_objects(self) -> bool:
        return self.example.evidence is Evidence.OBJECT

    @property
    def is_loose(self) -> bool:
        """Whether the dtype is only that of Python's numbers or of empty lists, which other samples may overturn."""
        loose = (Evidence.EMPTY_LIST, Evidence.PYTHON_INTS, Evidence.PYTHON_FLOATS)
        return self.field.dtype is None and self.example.evidence in loose

    @property
    def dtype(self) -> torch.dtype:
        return self.field.dtype or self.example.dtype

    def add(self, piece: Piece | Objects) -> None:
        """Unify the next piece with those before it. Raises `BadSample`."""
        if isinstance(piece, Arrays):
            examples = [_example(piece, at, self.count + at) for at in _telling_samples(piece.shapes)]
            self._shapes.append(piece.shapes)
        else:
            examples = [Example(self.count, Evidence.OBJECT, description=leaves.describe(piece[0]))]
        for each in examples:
            converts = self.field.dtype is not None
            self.example = unify(self.name, self.example, each, converts=converts) if each.sample else each
        self.count += len(piece)

    def raw_shapes(self) -> Ints:
        """Return every sample's shape, `[samples, axes]`, with `empty_shape` for an empty sequence."""
        rank = len(self.example.shape)
        same_rank = (x if x.shape[1] == rank else np.tile(empty_shape(rank), (len(x), 1)) for x in self._shapes)
        self._shapes = [np.concatenate(list(same_rank))]
        return self._shapes[0]

    def shapes_and_axes(self, *, is_sequence: bool, infer: bool = True) -> tuple[Ints, tuple[int, ...]]:
        """Return every sample's shape, and the ragged axes. The arguments are as for `find_axes`.

        An empty sequence gets the other samples' sizes, and no steps.
        """
        shapes, field = self.raw_shapes(), self.field
        if shapes.shape[1] > 1 and (empty := shapes[:, -1] == UNKNOWN).any():
            known, samples = shapes[~empty], np.flatnonzero(~empty).tolist()
            guide = field if field.axis is not None or np.ptp(known, axis=0).any() else Field(axis=0)
            axes = find_axes(self.name, known, samples, guide, is_sequence=True, infer=True)
            usual = [0 if axis in axes else size for axis, size in enumerate(known[0].tolist())]
            shapes = np.where(empty[:, None], usual, shapes)
        return shapes, find_axes(self.name, shapes, range(self.count), field, is_sequence=is_sequence, infer=infer)


def _telling_samples(shapes: Ints) -> list[int]:
    """Return the first sample of a piece, the first that is not an empty sequence, and the first with elements."""
    if shapes[0].all():
        return [0]
    return sorted({0, int((shapes[:, -1] != UNKNOWN).argmax()), int(shapes.all(axis=1).argmax())})


def _example(piece: Arrays, at: int, sample: int) -> Example:
    shape = tuple(piece.shapes[at].tolist())
    if shape == (0,) or UNKNOWN in shape:
        if piece.loose:
            return Example(sample, Evidence.EMPTY_LIST)
        return Example(sample, Evidence.EMPTY_ARRAY, piece.dtype)
    python = Evidence.PYTHON_INTS if piece.dtype == torch.int64 else Evidence.PYTHON_FLOATS
    evidence = Evidence.NO_ELEMENTS if 0 in shape else python if piece.loose else Evidence.DTYPE
    return Example(sample, evidence, piece.dtype, shape)
