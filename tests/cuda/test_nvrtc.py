"""The CUDA kernels, through the compiler that users' machines will run. That needs no driver."""

import re

import pytest

from gpuloader._kernels import cuda, stages


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", ["gather", *(kind for kind in stages.KINDS if kind != "log_mel")])
def test_it_compiles_to_few_registers_and_no_local_memory(name, architecture, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    program = nvrtc.createProgram(cuda.source(f"{name}.cu"), f"{name}.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "--std=c++17", "-ftz=true", "--ptxas-options=-v"])
    finally:
        log = nvrtc.getProgramLog(program)
        print(log)
    assert f".text.gpuloader_{name}\0".encode() in nvrtc.getCUBIN(program)
    assert "warning" not in log
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64
    if name == "gather":
        ptx = nvrtc.getPTX(program).decode()
        assert re.search(r"ld\.global\.nc\.v2\.[ub]64", ptx)
        assert re.search(r"st\.global\.wb\.(v2\.[ub]64|v4\.[ub]32)", ptx)
