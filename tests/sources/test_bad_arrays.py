"""Array files that are damaged, oversized or pickled."""

import fractions
import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from gpuloader import DataError
from gpuloader.sources import read
from tests.sources.files import mel, npy_header, saved, torch_saved

NPY = saved(np.save, mel(0))


def archive(contents, claimed=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as file:
        file.writestr("mel.npy", contents)
        file.infolist()[0].file_size = claimed or len(contents)
    return buffer.getvalue()


def nested(depth):
    return [nested(depth - 1)] if depth else torch.ones(1)


def circular():
    items = []
    items += [items, items]
    return items


HUGE = npy_header((2**38,))
REFUSED = {
    "empty.npy": (b"", "it is empty"),
    "truncated.npy": (NPY[:-1], "describes 24 bytes .* but 23 follow. It is truncated"),
    "two.npy": (NPY + NPY, "one array to each file"),
    "text.npy": (b"1 2 3 4 5 6", r"not a \.npy file"),
    "pointer.npy": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "huge.npy": (HUGE + bytes(8), "describes 1,099,511,627,776 bytes"),
    "negative.npy": (npy_header((-1, -2)) + bytes(8), "no possible array"),
    "sizeless.npy": (npy_header((2**40,), "<U0"), "no possible array"),
    "long header.npy": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged.*array header"),
    "future.npy": (b"\x93NUMPY\x09\x00" + NPY[8:], "version 9.0"),
    "truncated.npz": (archive(NPY)[:-30], "truncated"),
    "changed.npz": (archive(NPY).replace(NPY, NPY[:-1] + b"?"), "CRC"),
    "huge.npz": (archive(HUGE), "in 'mel', its header describes"),
    "agreeing.npz": (archive(HUGE, len(HUGE) + 2**40, zipfile.ZIP_DEFLATED), "more than it can hold"),
    "bzip2.npz": (archive(NPY, compression=zipfile.ZIP_BZIP2), "numpy never writes"),
    "nothing.npz": (saved(np.savez), "holds no"),
    "truncated.pt": (torch_saved(torch.ones(9))[:-30], "truncated"),
    "huge.pt": (torch_saved({"x": torch.ones(1).expand(2**38)}), "claims 1,099,511,627,776 bytes"),
    "deep.pt": (torch_saved(nested(33)), "nested more than 32 deep"),
    "circular.pt": (torch_saved(circular()), "nested more than 32 deep"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name_and_before_allocating(write, name):
    contents, cause = REFUSED[name]
    source = read(write(contents, name))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"{name}: .*{cause}"):
            source[0]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_nesting_up_to_the_limit_loads(write):
    assert read(write(torch_saved(nested(32)), "x.pt"))[0]["data"] == nested(32)


def test_a_file_removed_after_the_listing(corpus):
    source = read(corpus)
    (corpus / "mels/a.npy").unlink()
    with pytest.raises(DataError, match=r"a\.npy: it cannot be opened"):
        source[0]


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


savers = pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda value: saved(np.save, {"value": value})),
        ("x.npz", lambda value: saved(np.savez, value=value)),
        ("x.pt", lambda value: torch_saved({"value": value})),
    ],
)


@savers
def test_no_pickle_runs_unless_allowed(write, tmp_path, name, save):
    path = write(save(MakesAFile(tmp_path / "ran")), name)
    with pytest.raises(DataError, match=f"{name}: .*allow_pickle=True"):
        read(path)[0]
    assert not (tmp_path / "ran").exists()
    read(path, allow_pickle=True)[0]
    assert (tmp_path / "ran").exists()


@savers
def test_allowed_pickles_give_their_objects(write, name, save):
    third = fractions.Fraction(1, 3)
    write(save(third), name)
    assert read(write(name), allow_pickle=True)[0]["value"] == third
