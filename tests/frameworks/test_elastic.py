"""Resuming an epoch on other ranks or with another batch size, under the frameworks."""

import collections
import itertools
import json

import lightning.pytorch as pl
import pytest
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader
from gpuloader.lightning import GPUDataModule
from tests.frameworks import elastic_ranks
from tests.frameworks.elastic_ranks import CASES, COUNT, STEPS, weights
from tests.frameworks.support import QUIET, Counting, job, resident, torchrun, trainer
from tests.loader.test_elastic import as_rank

pytestmark = QUIET


def joined(batches):
    return sorted(itertools.chain(*batches))


def check_ends(report, ends):
    """Check that the work of an epoch's end came after these numbers of batches, and at no other time."""
    for event in ("validation", "schedule", "end"):
        assert [done for name, done in report["events"] if name == event] == ends, event
    assert all(["step", done] in report["events"] for done in ends)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Of a gloo job that is killed on 2 processes, restarted and killed on 3, and restarted on 1."""
    folder = tmp_path_factory.mktemp("elastic")
    resident(COUNT).save(folder / "train")
    for ranks in (2, 3):
        torchrun(elastic_ranks.__file__, ranks=ranks, cwd=folder, killed=True)
    job(elastic_ranks.__file__, cwd=folder)
    found = collections.defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        for case, report in json.loads(path.read_text()).items():
            found[path.stem.rpartition("-")[0], case].append(report)
    return found


@pytest.mark.parametrize("case", ["-".join(case) for case in CASES])
@pytest.mark.parametrize("jobs", [{"two": 2, "after-two": 3}, {"two": 2, "three": 3, "after-three": 1}], ids=["3", "1"])
def test_a_killed_job_goes_on_with_other_processes(reports, jobs, case):
    seen = []
    for name, ranks in jobs.items():
        batches = [each["epochs"][0] for each in reports[name, case]]
        assert list(map(len, batches)) == [len(batches[0]) if "after" in name else STEPS] * ranks
        seen += itertools.chain(*batches)
    drawn = joined(batch for each in reports["unbroken", case] for batch in each["epochs"][0])
    assert joined(seen) == (drawn if "weight" in case else list(range(COUNT)))
    assert abs(len(drawn) - COUNT) < COUNT // 4
    for each in reports[name, case]:
        rest, following = each["epochs"]
        assert following == each["fresh"]
        if "events" in each:
            check_ends(each, [len(rest), len(rest) + len(following)])


class Saving(pl.Callback):
    """Saves wherever `ModelCheckpoint` can, and notes the batches that came before."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, runner, model, *_):
        self.saved.append((path := self.folder / f"{len(self.saved)}.ckpt", [*itertools.chain(*model.epochs)]))
        runner.save_checkpoint(path)

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def loader(count=24, **options):
    return DataLoader(resident(count), shuffle=True, seed=1, **options)


def fitted(train, checkpoint=None, model=Counting, **options):
    model, runner = model(), trainer(**options)
    runner.fit(model, train, DataLoader(resident(1)), ckpt_path=checkpoint)
    return model.report()


def checkpoints(folder, train, checkpoint=None, **options):
    saving = Saving(folder)
    fitted(train, checkpoint, callbacks=[saving], **options)
    return saving.saved


def second_epoch(train):
    train.set_epoch(1)
    return [batch["id"].tolist() for batch in train]


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"batch_size": 4}, {"batch_size": 12}),  # The old count reaches the new length, and passes it.
        ({"batch_size": 8}, {"batch_size": 3}),
        ({"max_tokens": 70}, {"max_tokens": 40}),
    ],
    ids=str,
)
def test_the_trainer_ends_each_epoch_with_the_loader_from_any_checkpoint(before, after, by_steps, tmp_path):
    following = second_epoch(loader(**after))
    limit = {"max_epochs": 2} if not by_steps else {"max_steps": 20, "callbacks": [StopAfterTwoEpochs()]}
    for path, done in checkpoints(tmp_path, loader(**before), max_epochs=1):
        report = fitted(loader(**after), path, accumulate_grad_batches=5, **limit)
        last, rest = report["epochs"][-1], [*itertools.chain(*report["epochs"][:-1])]
        assert last == following, path.name
        assert joined(done + rest) == list(range(24))
        report["events"] = [event for event in report["events"] if event[1]]  # Lightning may end an epoch twice.
        check_ends(report, [len(rest), len(rest) + len(last)][not rest :])


class StopAfterTwoEpochs(pl.Callback):
    def on_train_epoch_end(self, runner, model):
        runner.should_stop = runner.train_dataloader.state_dict()["epoch"] == 2


def test_the_rest_may_need_as_many_batches_as_a_whole_epoch(tmp_path):
    path, done = checkpoints(tmp_path, loader(batch_size=1), max_steps=1)[0]
    report = fitted(loader(batch_size=8), path, max_epochs=2, accumulate_grad_batches=2)
    assert joined(done + report["epochs"][0]) == list(range(24))
    check_ends(report, [3, 6])


def test_an_epoch_ends_properly_if_drop_last_leaves_it_no_batch(tmp_path):
    path, _ = checkpoints(tmp_path, loader(batch_size=4, drop_last=True), max_epochs=1)[4]
    report = fitted(loader(batch_size=8, drop_last=True), path, max_epochs=2)
    assert report["epochs"] == [second_epoch(loader(batch_size=8, drop_last=True))]
    report["events"].append(["step", 0])  # It came before the checkpoint.
    check_ends(report, [0, 3])


def test_twice_in_one_epoch_through_a_data_module_that_is_reloaded_and_measured_early(tmp_path):
    class Scheduled(Counting):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    seen, path = [], None
    for size in (2, 7, 3):
        model, saving = Scheduled(), Saving(tmp_path / str(size))
        runner = trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1, callbacks=[saving])
        runner.fit(model, GPUDataModule(resident(24), resident(1), batch_size=size, seed=1), ckpt_path=path)
        path, done = saving.saved[1]
        seen += done if size != 3 else model.epochs[0]
    assert joined(seen) == list(range(24))
    assert model.epochs[1] == second_epoch(loader(batch_size=3))
    check_ends(model.report(), [2, 10])


@pytest.mark.parametrize(("limit", "size", "left"), [(4, 2, 1), (4, 5, 1), (0.5, 2, 3), (0.5, 4, 0)])
def test_limit_train_batches_counts_the_batches_of_both_runs(limit, size, left, tmp_path):
    path, done = checkpoints(tmp_path, loader(batch_size=3), max_epochs=1, limit_train_batches=limit)[2]
    report = fitted(loader(batch_size=size), path, max_epochs=2, limit_train_batches=limit)
    seen, steps = [*itertools.chain(*report["epochs"])], limit if limit > 1 else 12 // size
    assert len(set(joined(done + seen[:left]))) == 9 + left * size
    assert seen[left:] == second_epoch(loader(batch_size=size))[:steps]
    report["events"].append(["step", 0])
    check_ends(report, [left, left + steps])


def test_accelerate_follows_a_state_from_other_ranks_or_refuses_it():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    data = resident(24)
    earlier = [DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank), seed=1) for rank in range(2)]
    done = [next(iter(each))["id"].tolist() for each in earlier]
    later = loader(batch_size=5)
    later.load_state_dict(earlier[0].state_dict())
    batches = iter(accelerator.prepare(later))
    done.append(next(batches)["id"].tolist())
    with pytest.raises(DataError, match=r"on as many processes.*leave it out of prepare"):
        later.state_dict()
    assert joined(done + [batch["id"].tolist() for batch in batches]) == list(range(24))

    with as_rank(0, 2):
        weighted = DataLoader(resident(COUNT), 4, seed=1, **weights())
        next(iter(weighted))
        weighted.load_state_dict(weighted.state_dict())
        with pytest.raises(DataError, match="one rank's share of a weighted draw"):
            list(weighted.batch_sampler)


@pytest.mark.parametrize("batch_size", [None, 5])
def test_ranks_take_turns_at_one_seeded_weighted_draw(batch_size):
    def drawn(rank, ranks):
        with as_rank(rank, ranks):
            train = DataLoader(range(COUNT), batch_size, seed=1, **weights())
            batches = list(train)
            assert len(batches) == len(train)
        return batches if batch_size is None else [number for batch in batches for number in batch.tolist()]

    whole = drawn(0, 1)
    assert [drawn(rank, 5) for rank in range(5)] == [(whole + whole[:4])[rank::5] for rank in range(5)]
