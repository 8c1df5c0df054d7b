"""Folders and globs, and what each kind of array file gives."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch

from gpuloader import DataError, GPUDataset, sources
from gpuloader.sources import read
from tests.sources.files import columns, mel, saved, torch_saved
from tests.support import processes

links = pytest.mark.skipif(sys.platform == "win32", reason="making links needs privileges")


def found(path, folder):
    return [os.path.relpath(each, folder).replace(os.sep, "/") for each in columns(read(path))["path"]]


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(saved(np.save, mel(0)))


def test_read_is_the_only_public_name():
    assert [name for name in vars(sources) if not name.startswith("_")] == sources.__all__ == ["read"]


def test_a_folder_gives_data_and_path(corpus):
    assert columns(read(corpus)) == {
        "data": [mel(n).tolist() for n in range(3)],
        "path": [str(corpus / "mels" / f"{name}.npy") for name in "abc"],
    }


def test_order_is_folder_by_folder_and_strays_are_passed_over(tmp_path):
    fill(tmp_path, "b.npy", "a-b/x.npy", "a/z.NPY", "a/deep/y.npy")
    fill(tmp_path, ".DS_Store", "._b.npy", "__MACOSX/._b.npy", ".cache/c.npy", "Thumbs.db", "README.txt")
    assert found(tmp_path, tmp_path) == ["a/deep/y.npy", "a/z.NPY", "a-b/x.npy", "b.npy"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("p1/*.npy", ["p1/a.npy", "p1/b.NPY"]),
        ("**/a.npy", ["p1/a.npy", "p2/a.npy", "q[1]/a.npy"]),
        ("p*", ["p1/a.npy", "p1/b.NPY", "p2/a.npy"]),
        ("p1/**", ["p1/a.npy", "p1/b.NPY"]),
        ("q[1]", ["q[1]/a.npy"]),
        ("p2/a.npy", ["p2/a.npy"]),
    ],
)
def test_globs_and_single_files(tmp_path, pattern, expected):
    fill(tmp_path, "p1/a.npy", "p1/b.NPY", "p1/._a.npy", "p1/notes.txt", "p2/a.npy", "q[1]/a.npy")
    assert found(tmp_path / pattern, tmp_path) == expected


@links
def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, "here/a.npy", "elsewhere/b.npy")
    (tmp_path / "here/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "here/again").symlink_to(tmp_path / "here")
    assert found(tmp_path / "here", tmp_path) == ["here/a.npy", "here/more/b.npy"]


@links
def test_broken_links_are_reported_together(corpus):
    for name in ("x.npy", "y.npy"):
        (corpus / name).symlink_to(corpus / "gone")
    with pytest.raises(DataError, match=r"2 files are missing:\n.*x\.npy\n.*y\.npy"):
        read(corpus)


@pytest.mark.parametrize(("name", "cause"), [("", "found no .npy"), ("*.pt", "found no .npy"), ("x", "no such file")])
def test_nothing_to_read(tmp_path, name, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("option", [{"root": "."}, {"names": ["mel"]}, {"delimiter": "|"}, {"encoding": "utf-8"}])
def test_a_manifests_options_are_not_ignored(corpus, option):
    with pytest.raises(DataError, match=f"{next(iter(option))}= does not apply"):
        read(corpus, **option)


@pytest.mark.parametrize(
    "array",
    [np.asfortranarray(mel(1)), mel(1).astype(">f8"), np.array(3, np.int8), np.zeros((0, 80)), np.eye(2, dtype=bool)],
    ids=["fortran", "big-endian", "scalar", "empty", "bool"],
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_arrays_come_back_as_saved(write, array, version):
    data = read(write(saved(np.lib.format.write_array, array, version), "x.npy"))[0]["data"]
    np.testing.assert_array_equal(data, array, strict=True)
    assert data.flags.writeable


@pytest.mark.parametrize("rows", [3, 2**20])
@pytest.mark.parametrize("dtype", [">f8", "M8[s]", "S5", [("a", "i2"), ("b", "f4", (2,))]], ids=str)
def test_small_and_large_arrays_load_as_numpy_loads_them(write, rows, dtype):
    array = np.asfortranarray((np.arange(2 * rows) % 999).reshape(rows, 2).astype(dtype))
    for name, contents in {"x.npy": saved(np.save, array), "x.npz": saved(np.savez, data=array)}.items():
        data = read(write(contents, name))[0]["data"]
        assert (data.dtype, data.strides, data.flags.writeable) == (array.dtype, array.strides, True)
        assert np.array_equal(data, array)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_version_3_keeps_its_field_names_and_is_checked_for_size(write):
    array = np.array([(1.5, 2)], [("音高", "f4"), ("счёт", "i2")])
    contents = saved(np.save, array)
    assert contents.startswith(b"\x93NUMPY\x03")
    for name, each in {"x.npy": contents, "x.npz": saved(np.savez, data=array)}.items():
        np.testing.assert_array_equal(read(write(each, name))[0]["data"], array, strict=True)
    with pytest.raises(DataError, match=r"describes 6 bytes .* but 5 follow"):
        read(write(contents[:-1], "x.npy"))[0]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("x.npz", saved(np.savez, mel=mel(0), text="héllo")),
        ("x.NPZ", saved(np.savez_compressed, mel=mel(0), text="héllo")),
        ("x.pt", torch_saved({"mel": torch.tensor(mel(0)), "text": "héllo"})),
        ("x.pt", torch_saved({"mel": torch.tensor(mel(0)), "text": "héllo"}, _use_new_zipfile_serialization=False)),
    ],
    ids=["npz", "compressed", "pt", "old pt"],
)
def test_archives_and_dicts_give_their_own_names(write, name, contents):
    path = write(contents, name)
    assert columns(read(path)) == {"path": [str(path)], "mel": [mel(0).tolist()], "text": ["héllo"]}
    assert type(read(path)[0]["text"]) is str


def test_a_files_own_path_is_kept(write):
    path = write(saved(np.savez, path="clip.wav"), "x.npz")
    assert read(path)[0] == {"file": str(path), "path": "clip.wav"}


def test_tensors_saved_from_a_gpu_load_on_the_cpu(write, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        contents = torch_saved(torch.tensor(mel(0)))
    assert b"cuda:3" in contents
    torch.testing.assert_close(read(write(contents, "x.pt"))[0]["data"], torch.tensor(mel(0)))


def test_files_are_loaded_only_when_asked_for_and_from_any_directory(corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    source = pickle.loads(pickle.dumps(read("mels")))
    np.save("mels/c.npy", mel(7))
    monkeypatch.chdir(corpus.parent)
    assert source[-1]["data"].tolist() == mel(7).tolist()
    assert source[-1]["path"] == os.path.join("mels", "c.npy")


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")
def test_no_file_stays_open(corpus, write):
    write(saved(np.savez, mel=mel(0)), "x.npz")
    write(torch_saved(torch.ones(2)), "y.pt")
    kept = [(source, list(source)) for source in (read(corpus), read(write("x.npz\ny.pt\nmels/a.npy")))]
    assert [len(samples) for _, samples in kept] == [5, 3]
    assert not any(str(corpus) in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))


def test_later_errors_name_the_file(tmp_path):
    for n, dtype in enumerate(["f4", "f4", "f8"]):
        np.savez(tmp_path / f"take {n}.npz", id="same", mel=mel(n).astype(dtype))
    with pytest.raises(DataError, match=r"sample 2 \(.*take 2\.npz\): found float64"):
        GPUDataset(read(tmp_path))


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["fork", "spawn"])
def test_workers(corpus, write, method):
    processes.script(
        f"""
        import multiprocessing
        from gpuloader import GPUDataset
        from gpuloader.sources import read

        multiprocessing.set_start_method({method!r})
        source = read({str(corpus)!r}) + read({str(write("mels/c.npy"))!r})
        assert GPUDataset(source, num_workers=1).batch(range(4))["data_lengths"].tolist() == [2, 3, 4, 4]
        """
    )


@links
@pytest.mark.parametrize("pattern", ["", "*/*.npy"])
def test_a_folder_that_is_reached_twice_is_refused(tmp_path, pattern):
    fill(tmp_path, "v1/a.npy")
    (tmp_path / "latest").symlink_to(tmp_path / "v1")
    with pytest.raises(DataError, match=r"latest and .*v1 are the same folder"):
        read(tmp_path / pattern)


def test_an_empty_text_array_is_an_empty_list(tmp_path):
    np.savez(tmp_path / "a.npz", words=np.array([], str))
    assert repr(read(tmp_path)[0]["words"]) == "[]"
