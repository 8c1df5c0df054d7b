"""The native kernels under AddressSanitizer and UBSan."""

import pytest

from tests.kernels import native
from tests.support import processes


@pytest.mark.parametrize("suite", ["test_oracle.py", "test_transforms.py", "test_audio.py"])
def test_the_suite_is_clean(suite):
    arguments = ("-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", f"tests/kernels/{suite}")
    done = processes.succeed(*arguments, "-k", "not torch", env=native.sanitized_env())
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("executor", ["host", "cuda"])
def test_a_read_past_the_source_is_caught(executor):
    code = f"""
import numpy, torch
from gpuloader import GPUDataset
from tests.kernels import native
data = GPUDataset([torch.ones(1001)], device="cpu")
data._store.column("data").values = torch.from_numpy(numpy.ones(1000, "f4"))
with native.in_charge({executor!r}):
    data.batch([0])
"""
    assert "heap-buffer-overflow" in processes.run("-c", code, env=native.sanitized_env()).stderr
