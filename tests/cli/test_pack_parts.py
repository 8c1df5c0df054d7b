"""`pack --part`: the parts together must be the file that packing the whole source gives."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from gpuloader import DataError, Field, GPUDataset
from gpuloader.sources import read
from tests.support import processes

GRID = [[1, 2, 3], [4, 5, 6]]
COLUMNS = {
    "equal lengths in one": [[1, 2], [3, 4], [5], [6, 7, 8], [9], [9]],
    "equal lengths in each": [[1], [2], [3, 4], [5, 6], [7, 8, 9], [1, 2, 3]],
    "equal lengths in all": [[1, 2]] * 6,
    "a second axis": [GRID, GRID, [[1], [2]], [[3], [4]], GRID, GRID],
    "ints then floats": [1, 2, 3, 0.5, 4, 5],
    "lists of ints then floats": [[1, 2], [3], [0.5], [1], [2, 2], [3, 3]],
    "empty lists then floats": [[], [], [0.5], [1.5, 2], [], []],
    "empty lists then grids": [[], [], GRID, [[1], [2]], GRID, []],
    "empty lists and equal grids": [[], [], GRID, GRID, GRID, []],
    "empty lists then words": [[], [], ["a"], ["b", "c"], [], ["d"]],
    "only empty lists": [[]] * 6,
}


def manifest(rows):
    Path("list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "list.jsonl"


def pack_parts(run, source, count, *flags):
    return [
        json.loads(run("pack", source, "out.st", "--part", f"{number}/{count}", "--json", *flags))["path"]
        for number in range(count)
    ]


def assert_parts_make_the_whole(run, source, count, *flags):
    run("pack", source, "whole", *flags)
    pack_parts(run, source, count, *flags)
    GPUDataset.load("out-*").save("joined")
    assert Path("joined").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_parts_agree(run, column, count):
    assert_parts_make_the_whole(run, manifest({"n": n, "x": x} for n, x in enumerate(column)), count)


@pytest.mark.parametrize("flag", ["x=float16", "x=int16", "float16"])
def test_ints_and_empty_lists_among_narrowed_floats(run, flag):
    source = manifest({"x": x} for x in [[0.5, 0], [0.25], [0, -1], [0], [], []])
    assert_parts_make_the_whole(run, source, 3, "--storage-dtype", flag)


def test_a_field_with_its_own_lengths_in_parts_of_one_sample(run):
    assert_parts_make_the_whole(run, manifest({"mel": f"mels/{n}.npy", "mel_lengths": 10 + n} for n in range(3)), 3)


@pytest.mark.parametrize(
    ("column", "message"),
    [([2**53 + 1, 0.5], "9007199254740993 is among floats"), ([True, 1], "found int64, but sample 0 is bool")],
)
def test_what_the_whole_refuses(run, column, message):
    run("pack", manifest({"x": x} for x in column), "whole", status=1)
    with pytest.raises(DataError, match=message):
        GPUDataset.load(pack_parts(run, "list.jsonl", 2))


def test_a_part_reads_only_its_own_and_can_be_run_again(run):
    good = Path("mels/1.npy").read_bytes()
    Path("mels/1.npy").write_bytes(b"broken")
    assert "GPUDataset.load('out-*-of-00002.st')" in run("pack", "mels", "out.st", "--part", "1/2")
    assert "1.npy" in run("pack", "mels", "out.st", "--part", "0/2", status=1)
    assert sorted(os.listdir()) == ["mels", "out-00001-of-00002.st"]
    assert len(GPUDataset.load("out-00001-of-00002.st")) == 4
    with pytest.raises(DataError, match=r"missing: 0.*--part 0/2"):
        GPUDataset.load("out-*")
    Path("mels/1.npy").write_bytes(good)
    run("pack", "mels", "out.st", "--part", "0/2")
    assert "--force" in run("pack", "mels", "out.st", "--part", "0/2", status=1)
    assert GPUDataset.load("out-*").lengths_of("data").tolist() == list(range(10, 18))
    with pytest.raises(DataError, match=r"it has parts. Load 'out-\*-of-\*.st'"):
        GPUDataset.load("out.st")


def test_a_glob_goes_by_part_numbers_and_a_list_as_given(run):
    first, second = pack_parts(run, "mels", 2)
    assert GPUDataset.load([second, first]).lengths_of("data").tolist() == [14, 15, 16, 17, 10, 11, 12, 13]
    os.rename(first, "z.st")
    assert GPUDataset.load("*.st").lengths_of("data").tolist() == list(range(10, 18))


def test_parts_that_do_not_belong_together(run):
    first, second = pack_parts(run, "mels", 2)
    Path("copy").write_bytes(Path(first).read_bytes())
    run("pack", "mels", "whole"), run("pack", "mels", "third", "--part", "1/3")
    run("pack", "mels", "narrow", "--part", "1/2", "--storage-dtype", "float16")
    np.save("mels/8.npy", np.ones((3, 4), np.float32))
    run("pack", "mels", "later", "--part", "1/2")
    for others, message in [
        ([second, "copy"], "both part 0/2"),
        (["whole"], "the other a whole dataset"),
        (["third-00001-of-00003"], "the other one of 3 parts"),
        (["later-00001-of-00002"], "samples=8.*samples=9"),
        (["narrow-00001-of-00002"], "storage_dtype=None in one and torch.float16"),
    ]:
        with pytest.raises(DataError, match=message):
            GPUDataset.load([first, *others])


def test_parts_at_different_sample_rates(run):
    soundfile, _ = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    Path("wavs").mkdir()
    for n in range(2):
        soundfile.write(f"wavs/{n}.wav", np.zeros(800), 8000)
    run("pack", "wavs", "out", "--part", "0/2", "--audio")
    run("pack", "wavs", "out", "--part", "1/2", "--sample-rate", 16000)
    with pytest.raises(DataError, match=r"sample_rate=8000.*sample_rate=16000"):
        GPUDataset.load("out-*")


def test_inspect_takes_a_glob_of_parts(run):
    run("pack", "mels", "whole"), pack_parts(run, "mels", 3)
    parts, whole = (json.loads(run("inspect", path, "--json")) for path in ("out-*", "whole"))
    assert (parts["samples"], parts["fields"]) == (8, whole["fields"])


@pytest.mark.parametrize("part", ["2/2", "1", "-1/2", "0/0", "0/100000", "auto"])
def test_bad_part_numbers(run, monkeypatch, part):
    monkeypatch.delenv("RANK", raising=False)
    assert "--part" in run("pack", "mels", "out", f"--part={part}", status=2)


def test_torchrun_packs_every_part():
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    processes.succeed(*launch, "-m", "gpuloader", "pack", "mels", "out", "--part", "auto", cwd=Path.cwd())
    assert GPUDataset.load("out-*").lengths_of("data").tolist() == list(range(10, 18))


@pytest.mark.parametrize("kind", ["folder", "manifest", "parquet"])
def test_parts_of_a_source_that_changed_but_kept_its_size(run, kind):
    def source(names):
        if kind == "folder":
            Path(f"mels/{names[0]}.npy").write_bytes(Path("mels/7.npy").read_bytes())
            Path(f"mels/{names[1]}.npy").unlink(missing_ok=True)
            return "mels"
        if kind == "manifest":
            return manifest({"name": name} for name in names)
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.table({"name": [f"{names[0]}{n}" for n in range(4)]}), "a.parquet")
        return "a.parquet"

    run("pack", source("09"), "out.st", "--part", "0/2")
    run("pack", path := source("90"), "out.st", "--part", "1/2")
    with pytest.raises(DataError, match=r"different listings.*--force"):
        GPUDataset.load("out-*")
    run("pack", Path(path).resolve(), "out.st", "--part", "0/2", "--force")
    assert len(GPUDataset.load("out-*")) == len(read(path))


def test_the_advice_about_parts_works(run):
    np.save("mels/7.npy", np.ones((3, 4), np.float64))
    run("pack", "mels", "out.st", "--part", "0/8")
    with pytest.raises(DataError, match=r"Load 'out-\*-of-\*\.st'"):
        GPUDataset.load("out.st")
    with pytest.raises(DataError, match="gpuloader pack --part 1/8"):
        GPUDataset.load("out-*-of-*.st")
    pack_parts(run, "mels", 8, "--force")
    with pytest.raises(DataError, match=r"sample 7 \(mels/7.npy, in out-00007.*Field\(dtype=torch.float32\)"):
        GPUDataset.load("out-*-of-*.st")
    assert GPUDataset.load("out-*-of-*.st", {"data": Field(dtype="float32")})[7]["data"].eq(1).all()
    pack_parts(run, "mels", 8, "--force", "--dtype", "data=float32")
    GPUDataset.load("out-*-of-*.st").save("whole")
    assert "GPUDataset.load(path, fields).save(out)" in run("pack", "whole", "again", status=1)
    GPUDataset.load("whole", {"data": Field(pad_value=1)}).save("again")
    assert GPUDataset.load("again").batch([6, 7])["data"][1].eq(1).all()
