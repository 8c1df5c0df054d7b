"""A stage that is added to the order works with ranks, shards and resuming, with no other change."""

import numpy as np
import pytest

from gpuloader._order import stages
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
