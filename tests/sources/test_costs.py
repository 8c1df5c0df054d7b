"""Reading a file takes memory in proportion to it, and no work for each number in a list."""

import json
import sys
import tracemalloc

import numpy as np
import pytest

from gpuloader.sources import read


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_loaded_without_a_second_copy(tmp_path, save):
    save(tmp_path / "a.npz", x=np.zeros(1 << 25, np.uint8))
    sample, peak = peak_of(lambda: read(tmp_path / "a.npz")[0])
    assert peak < 1.3 * sample["x"].nbytes


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "cell", ['"' * 300_001, 'a"' * 200_000, "1" + " 234" * 200_000 + ' "'], ids=["q", "aq", "digits"]
)
def test_a_cell_of_many_repeats(write, cell, delimiter):
    quoted = cell.replace('"', '""')
    path = write(f'id{delimiter}text\n1{delimiter}"{quoted}"\n')
    sample, peak = peak_of(lambda: read(path)[0])
    assert sample["text"] == cell
    assert peak < 30 * path.stat().st_size


def test_json_values_are_copied_at_every_depth_but_not_number_by_number(write):
    row = {"tokens": list(range(5000)), "words": [{"span": [1, 2]}]}
    source, calls = read(write(json.dumps(row), "a.jsonl")), []
    sys.setprofile(lambda *event: calls.append(event))
    try:
        sample = source[0]
    finally:
        sys.setprofile(None)
    assert len(calls) < 500
    sample["tokens"].clear()
    sample["words"][0]["span"].clear()
    assert source[0] == row
