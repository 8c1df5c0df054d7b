"""Running one combination on all its ranks, and checking what every loader promises."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from gpuloader import DataLoader, Field
from gpuloader.transforms import Crop
from tests.combinations import plain_loop, sources
from tests.support import oracle

EPOCHS = 2


@dataclasses.dataclass
class Case:
    """What the choices of a combination add up to. A choice sets some of these, and dicts are merged."""

    lengths: tuple = ()  # Of each sample's mel.
    source: Callable = None  # (samples, an empty folder, **fields and outputs) -> a dataset
    streamed: bool = False
    declared: bool = False  # Whether a stream tells its own lengths.
    sharded: bool = False
    join: Callable = None  # (a function from samples to a dataset, samples) -> a dataset, and the samples that it has
    on_loader: bool = False  # Whether the loader gets `fields` and `outputs`, in place of the dataset.
    mel: dict = dataclasses.field(default_factory=lambda: {"axis": 0})  # Options of each `Field`.
    gate: dict = dataclasses.field(default_factory=lambda: {"axis": 0})
    audio: dict = dataclasses.field(default_factory=lambda: {"axis": 0})
    ids: dict = dataclasses.field(default_factory=lambda: {"axis": 0})
    outputs: Callable = None  # The names in a batch -> the mapping to pass as `outputs`.
    loader: dict = dataclasses.field(default_factory=dict)  # Arguments of `DataLoader`.
    crops_as_transforms: bool = False  # Whether the loader gets its `crop` as `Crop`s, first in `transform`.
    weighted: bool = False
    ranks: int = 1
    transform: Callable = None  # A mapping from each field to its name in a batch -> the loader's `transform`.
    model: Callable = None  # (one unpadded sample, mel's axis) -> the fields that the transform changes or adds.
    changes: tuple = ()  # The fields that the transform computes.
    masks: tuple = ()  # The fields in which it sets random real steps to `plain_loop.MASKED`.
    resizes: tuple = ()  # The fields whose lengths it changes.
    widths: dict = dataclasses.field(default_factory=dict)  # The padded lengths that it gives those, if fixed.
    adds: tuple = ()  # The names that it adds to a batch.
    draws: tuple = ()  # The names under which it adds a random number.
    unchecked: tuple = ()  # Other names in a batch. They only have to repeat after a resume.
    stops: Callable = None  # Steps in an epoch -> how many steps each run takes before its state is saved.
    resumed_with: dict = dataclasses.field(default_factory=dict)  # A choice that applies from the middle of an epoch.

    def changed(self, *choices):
        case = copy.copy(self)
        for name, value in itertools.chain.from_iterable(choice.items() for choice in choices):
            old = getattr(case, name)
            setattr(case, name, old | value if isinstance(old, dict) else old + value if type(old) is tuple else value)
        if case.streamed:  # A stream cannot know that two fields are equally long, so its user has to say.
            case.gate = {"aligned_with": False} | case.gate
        if case.weighted and not (case.by_length or case.sharded):  # Only those split a weighted draw among ranks.
            case.ranks = 1
        return case

    @property
    def fields(self):
        return {name: getattr(self, name) for name in plain_loop.SEQUENCES}

    @property
    def by_length(self):
        return "bucket_by" in self.loader or "max_tokens" in self.loader

    @property
    def seeded(self):
        return self.by_length or "seed" in self.loader

    def has(self, *arguments):
        return any(argument in self.loader for argument in arguments)


class Job:
    """A combination's dataset, and the loaders of its ranks, all in this process."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        self.options = {"fields": {name: Field(**options) for name, options in case.fields.items()}}
        if case.outputs:
            self.options["outputs"] = plain_loop.outputs(case)
        self.samples = sources.samples(case.lengths, case.mel["axis"])
        self.data, chosen = case.join(self._dataset, self.samples)
        self.numbers = [int(sample["number"]) for sample in chosen]
        self.weights = [(at + 1) % 4 for at in range(len(chosen))]

    def _dataset(self, samples):
        options = {"fields": sources.storage(self.options["fields"])} if self.case.on_loader else self.options
        return self.case.source(samples, Path(tempfile.mkdtemp(dir=self.folder)), **options)

    def loader(self, case, rank):
        options = case.loader | (self.options if case.on_loader or case.streamed else {})
        if case.streamed and not case.declared and case.has("bucket_by"):
            options["bucket_by"] = plain_loop.lengths(case, "mel", [self.samples[number] for number in self.numbers])
        names = {held: name for name, held in reversed(plain_loop.outputs(case).items())}
        if case.transform:
            options["transform"] = case.transform(names)
        if case.crops_as_transforms:
            crops = [Crop(names[name], length) for name, length in options.pop("crop").items()]
            others = options.get("transform", [])
            options["transform"] = crops + (others if isinstance(others, list) else [others])
        if case.weighted:
            options |= {"shuffle": None, "sampler": WeightedRandomSampler(self.weights, 20)}
        elif case.ranks > 1:
            sampler = DistributedSampler(self.data, case.ranks, rank, options.pop("shuffle", False))
            options["sampler"] = sampler
        torch.manual_seed(0)
        return DataLoader(self.data, **options)

    def run(self, case, rank, state=None, steps=None):
        """Return the batches of each epoch from `state` on, the loader, and its state after `steps` batches."""
        with as_rank(case, rank):
            loader, epochs, taken = self.loader(case, rank), [[] for _ in range(EPOCHS)], 0
            if state:
                torch.manual_seed(1)
                loader.load_state_dict(json.loads(state))
            for epoch in range(json.loads(state)["epoch"] if state else 0, EPOCHS):
                if case.ranks > 1:
                    loader.set_epoch(epoch)
                for batch in itertools.islice(loader, None if steps is None else steps - taken):
                    epochs[epoch].append(copy.deepcopy(batch) if case.has("reuse_buffers") else batch)
                    taken += 1
                if taken == steps:
                    break
            return Run(epochs, len(loader), json.dumps(loader.state_dict()))


Run = collections.namedtuple("Run", "epochs length state")


def as_rank(case, rank):
    """Stand in for a process group, which is where a loader with weighted draws finds its rank."""
    if not case.weighted or case.ranks == 1:
        return contextlib.nullcontext()
    answers = {"is_initialized": True, "get_rank": rank, "get_world_size": case.ranks}
    return mock.patch.multiple(torch.distributed, **{name: lambda *_, a=a: a for name, a in answers.items()})


def build(case, folder):
    """Do all that comes before a first batch, which is where a refusal has to come."""
    job = Job(case, folder)
    with as_rank(case, 0):
        loader = job.loader(case, 0)
        state = loader.state_dict() if case.resumed_with else None
    if state:
        with as_rank(later := case.changed(case.resumed_with), 0):
            job.loader(later, 0).load_state_dict(state)


def check(case, folder):
    job = Job(case, folder)
    runs = [job.run(case, rank) for rank in range(case.ranks)]
    check_run(job, case, runs)
    for epoch in range(EPOCHS):
        assert {len(run.epochs[epoch]) for run in runs} == {run.length for run in runs} == {runs[0].length}
        check_each_sample_once(job, case, [batch for run in runs for batch in run.epochs[epoch]])
    check_shuffling(job, case, runs)
    if case.by_length or case.declared or not case.streamed:
        check_largest_batches(job, case, runs)
    if case.stops and runs[0].length:
        check_resuming(job, case, runs)
    if case.resumed_with and runs[0].length:
        check_resuming_otherwise(job, case, runs)


def batches_of(run):
    return list(itertools.chain(*run.epochs))


def numbers_of(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def by_field(case, batch):
    return dict(batch) | {held: batch[name] for name, held in reversed(plain_loop.outputs(case).items())}


def check_run(job, case, runs, state=None):
    """Check each batch's values, size and structure, and the number of shapes."""
    plain = dataclasses.replace(case, transform=None, resizes=(), widths={})
    starts, structures, shapes, masked = [], set(), set(), 0
    for rank, run in enumerate(runs):
        # A transform hides where a crop or a piece began, so that is read from the same loader without the transform.
        untransformed = job.run(plain, rank, state) if case.transform and case.has("crop", "split_long") else run
        for batch, before in zip(batches_of(run), batches_of(untransformed), strict=True):
            found, samples = by_field(case, batch), [job.samples[number] for number in numbers_of([batch])]
            entries, began = plain_loop.cropped(plain, samples, by_field(case, before))
            starts += itertools.chain(*began.values())
            if case.has("split_long"):
                entries = plain_loop.split(plain, entries, by_field(case, before))
            check_size(plain, entries, found)
            if case.model:
                entries = [entry | case.model(entry, case.mel["axis"]) for entry in entries]
            plain_loop.assert_batch(case, entries, found, batch)
            masked += sum(int((found[name] == plain_loop.MASKED).sum()) for name in case.masks)
            structures.add(tuple((name, structure(value)) for name, value in batch.items()))
            if case.has("num_shapes"):
                widths = [plain_loop.found_width(case, name, found[name]) for name in case.fields]
                shapes.add((*widths, len(samples) * case.has("drop_last")))
            elif case.has("row_length"):
                shapes.add(len(found.get("mel_cu_seqlens", ())))
    assert len(structures) <= 1
    draws = [float(batch[name]) for run in runs for batch in batches_of(run) for name in case.draws]
    assert len(set(draws)) == len(draws)
    # The rest of an epoch that other settings began may need a longer cu_seqlens.
    assert len(shapes) <= case.loader.get("num_shapes", case.ranks if case.sharded else 1 + bool(state))
    if sum(case.lengths[number] > 9 for run in runs for number in numbers_of(batches_of(run))) > 20:
        assert bool(masked) == bool(case.masks)
        assert (len(set(starts)) > 2) == case.has("crop")


def structure(value):
    return (value.dtype, value.ndim, value.device) if isinstance(value, torch.Tensor) else type(value)


def check_size(case, entries, found):
    """Check the batch size, each budget, and the order within the batch."""
    count, most = len(found["mel"] if case.has("row_length") else entries), case.loader.get("batch_size")
    assert 0 < count <= (most or count)
    if case.has("drop_last") and not case.has("max_tokens"):
        assert count == most
    budgets = case.loader.get("max_tokens", {})
    for name, budget in (budgets if isinstance(budgets, dict) else {"mel": budgets}).items():
        packed = case.fields[name].get("layout") == "packed"
        steps = plain_loop.lengths(case, name, entries)
        assert (sum(steps) if packed else count * plain_loop.width(case, name, entries, found)) <= budget
    if case.has("sort_within_batch"):
        steps = plain_loop.lengths(case, case.loader["sort_within_batch"], entries)
        assert steps == sorted(steps, reverse=True)


def check_each_sample_once(job, case, batches, resumed=False, rest=()):
    """Check one epoch of all the ranks. The manual says which few samples may be left out or repeated.

    `rest` has the batches that came after a resume, whose size may be another.
    """
    seen, wanted = collections.Counter(numbers_of(batches)), collections.Counter(job.numbers)
    if case.weighted:
        assert set(seen) <= {number for number, weight in zip(job.numbers, job.weights, strict=True) if weight}
        return
    if case.has("split_long"):  # A sample comes once for each of its pieces.
        pieces = [max(-(-length // case.loader["row_length"]), 1) for length in case.lengths]
        wanted = collections.Counter({number: count * pieces[number] for number, count in wanted.items()})
    repeated, missing = (seen - wanted).total(), (wanted - seen).total()
    assert set(seen) <= set(wanted)
    if not case.by_length and not case.sharded:  # torch's DistributedSampler fills up the last step.
        assert repeated <= (case.ranks - 1 if resumed else -len(job.numbers) % case.ranks)
    elif case.has("drop_last"):
        assert not repeated
    elif repeated:
        assert case.sharded or repeated < case.ranks
        assert sum(len(batch["number"]) == 1 for batch in batches) >= len(batches) // (
            case.ranks if case.sharded else 1
        )
    if not case.has("drop_last"):
        assert not missing
    elif not case.has("row_length", "max_tokens"):
        assert missing < case.loader["batch_size"] * case.ranks * case.loader.get("num_shapes", 1) * (1 + case.sharded)
    elif not case.has("row_length", "num_shapes") and not case.sharded:
        assert missing < case.ranks or len({len(batch["number"]) for batch in rest or batches}) <= 1


def check_largest_batches(job, case, runs):
    """Check that the largest batches look like the others, and that no other has more samples or a larger mel."""
    counts = set()
    for rank, run in enumerate(runs if case.sharded else runs[:1]):
        with as_rank(case, rank):
            largest = job.loader(case, rank).largest_batches()
        counts.add(len(largest))
        usual = batches_of(run) if case.sharded else [batch for each in runs for batch in batches_of(each)]
        assert bool(largest) == bool(usual)
        assert len({tuple((name, structure(value)) for name, value in each.items()) for each in usual + largest}) <= 1
        # A packed batch also grows with copies of one sample, and with samples that fill a crop's window.
        may_exceed = case.mel.get("layout") and (case.weighted or case.has("crop"))
        for name in ("number", "mel")[: 1 if may_exceed else 2] if usual else ():
            sizes = [[by_field(case, batch)[name].numel() for batch in each] for each in (largest, usual)]
            assert max(sizes[0]) >= max(sizes[1]), name
    assert len(counts) == 1


def check_shuffling(job, case, runs):
    first, second = ([numbers_of(run.epochs[epoch]) for run in runs] for epoch in range(2))
    if not case.has("shuffle"):
        assert first == second
        if case.ranks == 1 and not case.by_length and not case.has("sort_within_batch"):
            assert first[0] == job.numbers[: len(first[0])]
    elif len(set(itertools.chain(*first))) > 12 * (case.ranks if case.sharded else 1):  # Each share is shuffled alone.
        assert first != second


def check_resuming(job, case, runs):
    """Check that runs which each stop, and hand their state to a new loader, add up to the unbroken run."""
    rank, state, epochs = case.ranks - 1, None, [[] for _ in range(EPOCHS)]
    for steps in [*case.stops(runs[0].length), None]:
        run = job.run(case, rank, state, steps)
        epochs = [earlier + later for earlier, later in zip(epochs, run.epochs, strict=True)]
        # With a seed, any rank's state serves every rank.
        state = job.run(case, 0, state, steps).state if rank and case.seeded and steps is not None else run.state
    assert list(map(len, epochs)) == [runs[0].length] * EPOCHS
    # Without a seed, only the epoch in which a state was saved has to repeat.
    repeat = EPOCHS if case.seeded else int(0 < case.stops(runs[0].length)[0] < runs[0].length)
    oracle.assert_same(epochs[:repeat], runs[rank].epochs[:repeat], "the resumed epochs")


def check_resuming_otherwise(job, case, runs):
    """Check that loaders with other settings deliver the rest of the epoch, and then go on as new ones would."""
    steps, later = (runs[0].length + 1) // 2, case.changed(case.resumed_with)
    state = job.run(case, 0, steps=steps).state
    rest = [job.run(later, rank, state) for rank in range(later.ranks)]
    check_run(job, later, rest, state)
    assert len({len(run.epochs[0]) for run in rest}) == 1
    delivered = [run.epochs[0][:steps] for run in runs] + [run.epochs[0] for run in rest]
    after = [batch for run in rest for batch in run.epochs[0]]
    check_each_sample_once(job, later if steps < runs[0].length else case, [*itertools.chain(*delivered)], True, after)
    if case.seeded:
        oracle.assert_same(rest[0].epochs[1], job.run(later, 0).epochs[1], "the next epoch")
