"""The native kernels under AddressSanitizer and UBSan."""

import pytest

from tests.kernels import native
from tests.support import processes


def test_the_oracle_suite_is_clean():
    arguments = ("-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "tests/kernels/test_oracle.py")
    done = processes.succeed(*arguments, "-k", "not torch", env=native.sanitized_env())
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("build", ["host_executor(folder)", "cuda_executor(native.load_cuda_kernel(folder))"])
def test_a_read_past_the_source_is_caught(build, tmp_path):
    code = f"""
import pathlib, numpy, torch
from gpuloader._kernels.description import Form, Gather, Windows
from tests.kernels import native
folder = pathlib.Path({str(tmp_path)!r})
form, windows = Form(torch.float32, torch.float32, bytes(4)), Windows(numpy.zeros(1, "i8"), width=1001)
source = torch.from_numpy(numpy.ones(1000, "f4"))
native.{build}([Gather(form, (source,), windows, torch.empty(1001), (1001, 1001, 1))], source.device)
"""
    assert "heap-buffer-overflow" in processes.run("-c", code, env=native.sanitized_env()).stderr
