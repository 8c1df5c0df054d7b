import pytest

from tests.saved.files import everything


@pytest.fixture
def path(tmp_path):
    """A file that holds one of everything."""
    everything().save(tmp_path / "data.safetensors")
    return tmp_path / "data.safetensors"
