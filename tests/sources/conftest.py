import numpy as np
import pytest

from tests.sources.files import mel


@pytest.fixture
def corpus(tmp_path):
    """A folder that holds mels/a.npy, mels/b.npy and mels/c.npy."""
    (tmp_path / "mels").mkdir()
    for n, name in enumerate("abc"):
        np.save(tmp_path / "mels" / f"{name}.npy", mel(n))
    return tmp_path


@pytest.fixture
def write(corpus):
    """Saves a manifest beside the corpus, byte for byte."""

    def write(contents, name="list.txt"):
        (corpus / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return corpus / name

    return write
