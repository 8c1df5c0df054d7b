"""The stages on their own: new ones work with ranks, shards and resuming, and long samples come as pieces."""

import functools
import itertools

import numpy as np
import pytest

from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items, share_out
from gpuloader._order.plan import Share
from tests.loader.test_resume import check_every_stop
from tests.sampling.test_budgets import LENGTHS, dropping, ids


def drop_short(items):
    return items.take(np.flatnonzero(items.lengths >= 10))


def shortest_first(steps, generator):
    longest = [steps.items.lengths[batch].max() for batch in steps.batches.take(steps.table[:, 0]).batches()]
    return steps._replace(table=steps.table[np.argsort(longest, kind="stable")])


@pytest.mark.parametrize(("ranks", "shard"), [(1, False), (3, False), (3, True)])
def test_a_draw_and_a_deal_of_ones_own(ranks, shard, tmp_path, monkeypatch):
    def buckets(*arguments, usual=stages.buckets, **options):
        found = usual(*arguments, **options)
        return found._replace(draws=[*found.draws, drop_short], deals=[*found.deals, shortest_first])

    monkeypatch.setattr(stages, "buckets", buckets)
    loaders = dropping(tmp_path, ranks, shard=shard, count=60, drop_last=False)
    epochs = list(map(ids, loaders))
    assert len({*map(len, epochs), *map(len, loaders)}) == 1
    seen = [number for epoch in epochs for batch in epoch for number in batch]
    assert sorted(seen) == [number for number in range(60) if LENGTHS[number] >= 10]
    longest = [max(LENGTHS[number] for number in batch) for batch in epochs[0]]
    assert longest == sorted(longest) != longest[::-1]
    check_every_stop(lambda: dropping(tmp_path, ranks, shard=shard, count=60)[0], later_epochs_repeat=True)


def pieces_planner(lengths, row_length, rank=0, ranks=1, shard=False, left=None):
    chosen, equal = stages.rows(row_length, 4, split_long=True), EqualSteps(Share(True, rank, ranks))
    shares = functools.partial(share_out, sizes=lengths, ranks=ranks) if shard else None
    return stages.Planner(chosen.for_rest() if left else chosen, left or Items.of(lengths), equal, shares)


def test_pieces_leave_little_padding_and_one_sample_may_be_huge():
    for lengths in (np.random.default_rng(0).lognormal(6.5, 1.3, 5000).astype(np.int64), np.array([10**8 + 1])):
        planner = pieces_planner(lengths, 2048)
        assert lengths.sum() > 0.995 * 2048 * len(planner.sizes)
        assert planner.plan(np.random.default_rng(0)).pieces[1].sum() == lengths.sum()


@pytest.mark.parametrize("shard", [False, True])
def test_every_step_comes_once_although_ranks_and_row_length_change(shard):
    lengths, left, seen = np.array([*LENGTHS, 0, 3000]), None, []
    for row_length, ranks, stop in [(32, 2, 5), (20, 3, 4), (50, 4, None)]:
        planners = [pieces_planner(lengths, row_length, rank, ranks, shard, left) for rank in range(ranks)]
        assert len(set(map(len, planners))) == 1
        for planner in planners:
            for batch in itertools.islice(planner.plan(np.random.default_rng(0)).batches(), stop):
                assert not shard or set(batch.indices) <= set(planner.kept)
                assert batch.lengths.max() <= row_length
                pieces = zip(batch.indices, batch.starts, batch.lengths, strict=True)
                seen += [(index, start + step) for index, start, length in pieces for step in range(length)]
        left = stop and planners[0].left_at(stop, np.random.default_rng(0))
    assert sorted(seen) == [(index, step) for index, length in enumerate(lengths) for step in range(length)]
