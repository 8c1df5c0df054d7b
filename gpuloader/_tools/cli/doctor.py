"""`gpuloader doctor`."""

import argparse
import contextlib
import json
import platform
import warnings
from importlib import metadata
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._kernels.executors import executor_for
from gpuloader._text import size, table
from gpuloader._tools import selfcheck

SUMMARY = "Show versions, devices and executors, and check that each gives the right batches."
EXAMPLE = "gpuloader doctor > report.txt"

_PACKAGES = ("gpuloader", "torch", "numpy", "safetensors", "lightning", "pytorch-lightning", "accelerate")
_CUPY_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: `doctor` takes only `--json`."""


def run(arguments: argparse.Namespace) -> int:
    accelerator = _runtime.accelerator()
    count = _runtime.device_count(accelerator.type) if accelerator else 0
    devices = [_runtime.CPU, *(torch.device(accelerator.type, index) for index in range(count) if accelerator)]
    installed = {}
    for name in (*_PACKAGES, *_CUPY_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gpuloader is using slower")  # The report says so, with the reason.
        checks = [check for device in devices for check in selfcheck.checks(device)]
    report = {
        "versions": {
            "python": platform.python_version(),
            "platform": platform.platform(),
            "gpuloader": "not installed; run from a checkout",
            **installed,
            "torch's CUDA": torch.version.cuda or "none",
        },
        "devices": [_describe(device) for device in devices],
        "advice": _cupy_advice([name for name in _CUPY_PACKAGES if name in installed], devices),
        "checks": checks,
        "ok": not any(check["problem"] for check in checks),
    }
    print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 0 if report["ok"] else 1


def _describe(device: torch.device) -> dict[str, Any]:
    executor = executor_for(device)
    memory = None if device.type == "cpu" else _runtime.total_memory(device)
    return {"device": _runtime.device_name(device), "memory": memory, "executor": executor.name, "why": executor.reason}


def _cupy_advice(installed: list[str], devices: list[torch.device]) -> list[str]:
    """Return the commands that would give each GPU its CUDA kernel. A wrong CuPy wheel hides any other cause."""
    fixes = [executor_for(device).fix for device in devices if executor_for(device).fix]
    wanted = _runtime.cupy_package()
    # Plain `cupy` comes from conda or from source, and its name does not tell its CUDA.
    if any(map(_runtime.is_nvidia, devices)) and (len(installed) > 1 or set(installed) - {"cupy", wanted}):
        problem = f"{' and '.join(installed)} installed, but torch's CUDA {torch.version.cuda} needs only {wanted}"
        return [f"Found {problem}. Run: pip uninstall -y {' '.join(installed)} && {_runtime.cupy_install_command()}"]
    return list(dict.fromkeys(fixes))


def _text(report: dict[str, Any]) -> str:
    devices = [
        (each["device"], size(each["memory"]) if each["memory"] else "", each["executor"], each["why"])
        for each in report["devices"]
    ]
    checks = [(each["device"], each["executor"], each["home"], each["problem"] or "ok") for each in report["checks"]]
    sections = [
        "\n".join(f"{name}: {version}" for name, version in report["versions"].items()),
        table(("device", "memory", "executor", "why"), devices),
        table(("device", "executor", "home", "against a plain loop"), checks),
        *report["advice"],
        "Every check passed." if report["ok"] else "Some checks failed. Please include this output in a bug report.",
    ]
    return "\n\n".join(sections)
