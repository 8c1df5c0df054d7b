"""What a loader learns from streamed sources of `read`: their sequences, their lengths and their 16-bit audio.

`sources/` is a later layer, so a source is known here only by its attributes, above all `_declared`.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field, declares_sequence, leader_of, overridden
from gpuloader._ingest.columns import nested
from gpuloader._ingest.rates import is_source, parts_of
from gpuloader._order import checksums
from gpuloader._pipeline.options import Options
from gpuloader._types import Ints

_SAMPLES_COMPARED = 32
_KINDS = {1: "numbers", 2: "a mapping", 3: "text or no value"}
"""The words for what a source's `kinds` gives."""


@dataclasses.dataclass(eq=False)
class Corpus:
    """A source from `read`, or subsets and concatenations of such sources, as a loader with `options` streams it."""

    dataset: Any
    options: Options

    @classmethod
    def of(cls, dataset: Any, options: Options) -> "Corpus | None":
        """Return the corpus that `dataset` is, or None if anything in `dataset` is not a source."""
        return cls(dataset, options) if all(map(is_source, parts_of(dataset))) else None

    @property
    def sources(self) -> list[Any]:
        return list(dict.fromkeys(parts_of(self.dataset)))

    @functools.cached_property
    def fields(self) -> dict[Any, Field]:
        """The loader's `fields`, with an axis for each sequence that the sources declare or that an option names."""
        options, fields = self.options, dict(self.options.fields or {})
        named = [*self._named(), *options.windows, options.sort_within_batch]
        for source in self.sources:
            flat = {
                name: 0 for name, shape in source._declared.shapes.items() if name in named and len(shape or ()) == 1
            }
            for name, axis in (flat | source._declared.axes).items():
                fields[name] = overridden(Field(axis=axis), fields.get(name, Field()))
        return fields

    def is_ragged(self) -> bool:
        """Tell whether the first few samples differ in length, so that torch's own collate could not stack them."""
        places = (locate(self.dataset, index) for index in range(min(len(self.dataset), _SAMPLES_COMPARED)))
        with contextlib.suppress(DataError):  # A bad file is reported in its batch.
            return any(a != b for a, b in itertools.pairwise(source._declared.sizes(at) for source, at in places))
        return False

    def sequence_named(self, key: Any, option: str) -> str:
        """Return the sequence that `option` refers to by `key`. With None, only one may be ragged on its own."""
        known, own = self.sources[0]._declared.shapes, self.leaders()
        for name in (name for name in own if known and name not in known):
            raise DataError(f"{unknown_name('field', name, known)} A field that a transform adds takes no Field.")
        if key is None and len(own) > 1:
            raise DataError(
                f"say which field's length to batch by, as in bucket_by={own[0]!r}; "
                f"the fields that are ragged on their own are {own}"
            )
        if key is None and not own:
            raise DataError(
                f"none of the source's fields, {list(known)}, is known to be a sequence, so there is no length to "
                "batch by. For recordings, pass audio=True to read. For arrays, pass fields={name: Field(axis=...)}."
            )
        name = own[0] if key is None else str(key)
        if known and name not in known:
            raise DataError(unknown_name("field", key, known))
        if not declares_sequence(field := self.fields.get(name, Field())) or isinstance(field.axis, tuple):
            raise DataError(
                f"{option} names {name!r}, which is not a sequence with one ragged axis. "
                f"If it should be, pass fields={{{name!r}: Field(axis=...)}}."
            )
        return name

    def check_alike(self) -> None:
        """Refuse samples that could not be in one batch, because their fields or the kinds of their values differ."""
        for name in dict.fromkeys(name for source in self.sources for name in source._declared.json_fields):
            kinds = _arranged(self.dataset, {source: source._declared.kinds(name) for source in self.sources})
            found = [(int((kinds == kind).argmax()), words) for kind, words in _KINDS.items() if (kinds == kind).any()]
            if len(found) > 1:
                raise DataError(
                    f"field {name!r} has {' but '.join(f'{words} in sample {at}' for at, words in found[:2])}, so "
                    "those could not be in one batch. Leave the field out, by naming the others in read's columns=, "
                    "or leave such samples out with a Subset."
                )
        first, *others = ({*source._declared.shapes} for source in self.sources)
        for other in (other for other in others if first and other and other != first):
            raise DataError(
                f"the joined sources cannot be in one batch, since only some have {sorted(first ^ other)}. "
                "Pass columns= to read, with the columns that all of them have."
            )
        self._check_channels()

    def _check_channels(self) -> None:
        """Refuse recordings that are read with all their channels, unless they have equally many."""
        if any(source._options.channel != "all" for source in self.sources):
            return
        for name in (name for name in self.sources[0]._audio if all(name in each._audio for each in self.sources)):
            if isinstance(self.fields[name].axis, tuple):
                continue
            counts = _arranged(self.dataset, {source: source._channels(name) for source in self.sources})
            if len(odd := np.flatnonzero(counts != counts[:1])):
                first, other = (
                    source._file_of(name, at) for source, at in (locate(self.dataset, n) for n in (0, odd[0]))
                )
                raise DataError(
                    f"{first} and {other} have {counts[0]} and {counts[odd[0]]} channels, so they could not be in one "
                    "batch. Pass channel=0 or channel='mean' to read, or leave some files out."
                )

    def lengths(self, field: str, limit: int | None = None) -> Ints:
        """Return lengths that no sample exceeds. They are exact, unless they come from rounded durations.

        A sample whose duration leaves open whether it fits in `limit`, or in how many pieces, is measured.
        """
        axis = self.fields.get(field, Field()).axis
        return _arranged(
            self.dataset, {source: source._declared.lengths(field, limit, axis) for source in self.sources}
        )

    def nearest_lengths(self, field: str) -> Ints:
        """Return what `lengths_of` gives, for each of the dataset's indices."""
        return _arranged(self.dataset, {source: source.lengths_of(field).numpy() for source in self.sources})

    def selection(self) -> str:
        """Return a checksum that changes when a `Subset` takes other samples."""
        return checksums.of_arrays(*_subset_indices(self.dataset))

    def checksum(self) -> str:
        """Return a checksum of the sources, and of any lengths that the loader batches by. It holds for copies."""
        named = (leader_of(self.fields.get(name, Field())) or name for name in self._measured())
        lengths = (source._longest(name) for name in sorted(set(named)) for source in self.sources)
        return checksums.of_arrays([source._declared.checksum for source in parts_of(self.dataset)], *lengths)

    def check_durations(self, indices: Sequence[int]) -> None:
        """Raise `DataError` if one of a batch's recordings is longer than the duration that the plan went by."""
        for source, at in (locate(self.dataset, index) for index in indices) if self._measured() else ():
            source._declared.check_durations(at)

    def _named(self) -> list[Any]:
        """Return the fields that `bucket_by` or `max_tokens` names."""
        bucket_by, budgets = self.options.bucket_by, self.options.budgets
        return [*budgets] if isinstance(budgets, dict) else [bucket_by] if isinstance(bucket_by, str) else []

    def _measured(self) -> list[Any]:
        """Return the fields whose lengths the loader takes from the sources. With none named, there is only one."""
        is_implied = self.options.by_length and self.options.bucket_by is None
        return self._named() or (self.leaders() if is_implied else [])

    def leaders(self) -> list[Any]:
        """Return the sequences that are aligned with no other."""
        return [name for name, field in self.fields.items() if declares_sequence(field) and leader_of(field) is None]

    def budgets(self) -> Mapping[str, int]:
        """Return `max_tokens` for each field of recordings that is batched by the lengths that the sources give."""
        budgets = self.options.budgets
        by_field = budgets if isinstance(budgets, dict) else dict.fromkeys(self._measured(), budgets)
        return {name: budget for name, budget in by_field.items() if budget and name in self.sources[0]._audio}


class CorpusReader(Dataset[Any]):
    """The dataset that a loader's workers read, in the place of a corpus's own. Other attributes are that dataset's."""

    def __init__(self, corpus: Corpus, *, pads: bool) -> None:
        """If the loader `pads`, 16-bit recordings come as `Pcm`. If not, only this reader can see to the budget."""
        self._corpus, self._pads, self._budgets = corpus, pads, {} if pads else corpus.budgets()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._corpus.dataset, name)

    def __len__(self) -> int:
        return len(self._corpus.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._corpus.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        places = (locate(self._corpus.dataset, index) for index in indices)
        samples = [source._decoded(at, streamed=self._pads) for source, at in places]
        for name, budget in self._budgets.items():
            if any(len(samples) * sample[name].shape[-1] > budget for sample in samples):
                self._corpus.check_durations(indices)
        return samples


def locate(dataset: Any, index: Any) -> tuple[Any, int]:
    """Return the dataset under any subsets and concatenations that has a sample, and the sample's index there."""
    if isinstance(dataset, Subset):
        return locate(dataset.dataset, dataset.indices[index])
    at = operator.index(index)
    at += len(dataset) if at < 0 and -at <= len(dataset) else 0
    if not isinstance(dataset, ConcatDataset):
        return dataset, at
    part = bisect.bisect_right(dataset.cumulative_sizes, at)
    return locate(dataset.datasets[part], at - (dataset.cumulative_sizes[part - 1] if part else 0))


def with_padding(dataset: Any, options: Options) -> Options:
    """Return options that stream and pad `dataset` even if none were given, if it is a corpus that needs padding."""
    corpus = None if options.given() else Corpus.of(dataset, options)
    return dataclasses.replace(options, fields={}) if corpus is not None and corpus.is_ragged() else options


def check_order(dataset: Any, sampler: Any, options: Options) -> None:
    """Refuse an order that would jump about in a source which can only be read from start to end."""
    archive = next(filter(None, (part._declared.gzipped for part in parts_of(dataset) if is_source(part))), None)
    if archive is None:
        return
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if is_random or (isinstance(sampler, DistributedSampler) and sampler.shuffle):
        cause = "it cannot be streamed shuffled"
    elif options.by_length:
        cause = "it cannot be streamed in batches by length"
    elif any((np.diff(indices) < 0).any() for indices in _subset_indices(dataset)):
        cause = "it cannot be streamed through a Subset whose indices are not sorted"
    else:
        return
    raise DataError(
        f"{archive} is gzipped and can only be read in order, so {cause}. Decompress it, as with `gunzip`. Or read it "
        "once, with GPUDataset or `gpuloader pack`."
    )


def _subset_indices(dataset: Any) -> list[Ints]:
    return [np.asarray(part.indices, np.int64) for part in nested(dataset) if isinstance(part, Subset)]


def _arranged(dataset: Any, by_source: Mapping[Any, Ints]) -> Ints:
    """Return a value for each of the dataset's indices, from a value for each sample of each source."""
    if isinstance(dataset, Subset):
        return _arranged(dataset.dataset, by_source)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_arranged(part, by_source) for part in dataset.datasets])
    return by_source[dataset]
