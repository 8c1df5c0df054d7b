"""A save that fails, at any step, leaves the old file whole."""

import errno
import os
import shutil
import stat
import sys

import pytest

from gpuloader import DataError, GPUDataset
from gpuloader._saved.description import MAX_NAME_CHARACTERS
from tests.support import processes

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_error_leaves_only_the_old_file(path, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error), match=path.name if isinstance(error, OSError) else None):
        GPUDataset([1, 2]).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_a_kill_at_any_step_leaves_nothing_else_that_loads(path):
    before = path.read_bytes()
    processes.script(
        f"""
        import os, signal
        from gpuloader import GPUDataset

        data = GPUDataset([1, 2], device="cpu")
        for survived in range(2):
            if os.fork() == 0:
                steps = [lambda: os.kill(os.getpid(), signal.SIGKILL), *[lambda: None] * survived]
                os.fsync = lambda descriptor: steps.pop()()
                data.save({str(path)!r})
                os._exit(0)
            assert os.wait()[1] == signal.SIGKILL
        """
    )
    assert path.read_bytes() == before
    leftovers = [each for each in path.parent.iterdir() if each != path]
    assert sorted(each.read_bytes().startswith(bytes(9)) for each in leftovers) == [False, True]
    for leftover in leftovers:
        with pytest.raises(DataError, match="did not finish"):
            GPUDataset.load(leftover)


@posix_only
def test_the_data_then_the_header_then_the_name_reach_the_disk(path, monkeypatch):
    events = []

    def fsync(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        events.append("folder" if is_folder else "header" if any(os.pread(descriptor, 8, 0)) else "data")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", lambda *arguments: events.append("rename"))
    GPUDataset([1]).save(path)
    assert events == ["data", "header", "rename", "folder"]


def test_a_dataset_that_could_not_be_loaded_is_not_saved(path):
    before = path.read_bytes()
    with pytest.raises(DataError, match=r"cannot save .*1,024 characters"):
        GPUDataset([{"x" * (MAX_NAME_CHARACTERS + 1): 1}]).save(path)
    with pytest.raises(DataError, match=r"the key 1\.5"):
        GPUDataset([{1.5: 1}]).save(path)
    assert path.read_bytes() == before


@posix_only
def test_links_and_permissions_are_kept(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    shutil.copyfile(path, ordinary)
    assert path.stat().st_mode == ordinary.stat().st_mode
    link.symlink_to(path)
    path.chmod(0o640)
    GPUDataset([1]).save(link)
    assert link.is_symlink()
    assert (len(GPUDataset.load(path)), stat.S_IMODE(path.stat().st_mode)) == (1, 0o640)


def test_a_target_that_cannot_be_a_file(tmp_path):
    with pytest.raises(OSError, match="give the name of a file"):
        GPUDataset([1]).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        GPUDataset([1]).save(tmp_path / "no" / "data")
