"""How little is padding, how full the batches are, and how well they mix."""

import numpy as np
import pytest
from torch.utils.data import DistributedSampler

from benchmarks.batching import loader_over, quality
from gpuloader._tools.bench.workloads import WORKLOADS
from tests.support.processes import REAL_DATA

LENGTHS = REAL_DATA / "lengths"
MADE = np.array(WORKLOADS["ljspeech"].spread.lengths(13_100))


def real(name):
    if not LENGTHS.is_dir():
        pytest.skip("set GPULOADER_TEST_DATA to the folder of real data")
    return np.loadtxt(LENGTHS / f"{name}_frames.txt", dtype=np.int64)


@pytest.mark.parametrize(
    ("corpus", "padding", "padding_with_shapes"),
    [(None, 0.025, 0.08), ("ljspeech", 0.025, 0.075), ("librispeech_train-clean-100", 0.02, 0.068)],
)
def test_large_corpora(corpus, padding, padding_with_shapes):
    lengths = MADE if corpus is None else real(corpus)
    found = quality(lengths, max_tokens=20_000)
    assert found.padding <= padding
    assert found.fill >= 0.93
    assert found.meet_again <= 0.25
    assert quality(lengths, batch_size=32, num_shapes=8).padding <= padding_with_shapes


def test_a_small_skewed_corpus_trades_padding_against_mixing():
    found = quality(real("librispeech_dev-clean"), max_tokens=20_000)
    assert found.padding < 0.08
    assert found.meet_again < 0.35


def test_equal_lengths_mix_freely():
    found = quality(np.full(3200, 100), max_tokens=3200)
    assert (found.padding, found.fill) == (0, 1)
    assert found.meet_again < 0.02


def test_one_huge_outlier_costs_one_batch():
    usual, skewed = (loader_over(lengths, max_tokens=20_000) for lengths in (MADE, np.append(MADE, 19_000)))
    assert len(skewed) == len(usual) + 1


def test_batches_come_in_random_order():
    longest = [MADE[batch].max() for batch in loader_over(MADE, max_tokens=20_000).batch_sampler]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15


def test_ranks_get_similar_lengths_at_each_step():
    ranks = [loader_over(MADE, sampler=DistributedSampler(MADE, 4, rank), max_tokens=20_000) for rank in range(4)]
    longest = np.array([[MADE[batch].max() for batch in loader.batch_sampler] for loader in ranks])
    assert np.mean(longest.min(axis=0) / longest.max(axis=0)) > 0.97
