"""The package as users get it."""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import gpuloader
from tests.support import processes

CHECK = """
import sys, gpuloader
from gpuloader._tools.cli import main
from gpuloader._kernels import cuda
assert gpuloader.__file__.startswith(sys.argv[1]), gpuloader.__file__
assert "__global__" in cuda.source("gather.cu")
sys.exit(main(["bench", "--samples", "4", "--device", "cpu", "--json"]))
"""


def test_importing_loads_neither_cupy_nor_lightning_and_leaves_cuda_alone():
    processes.script(
        """
        import sys, torch, gpuloader
        assert not {"cupy", "lightning", "pytorch_lightning"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
        """
    )


def test_only_the_documented_names_are_public():
    public = {name for name, value in vars(gpuloader).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert (
        public
        == set(gpuloader.__all__)
        == {"Batch", "DataError", "DataLoader", "Field", "GPUDataset", "MemoryPlanError", "TupleBatch", "preview"}
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A fresh repository of the package's files, with an sdist and the wheel made from it in dist/."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("checkout")
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    for name in ("gpuloader", "docs"):
        shutil.copytree(processes.ROOT / name, folder / name, ignore=unbuilt)
    for name in ("pyproject.toml", "setup.cfg", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(processes.ROOT / name, folder)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    processes.succeed("-m", "build", cwd=folder)
    return folder


def executor_after_installing(what, folder, env=None):
    processes.succeed("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder, what, env=env)
    assert (folder / "gpuloader" / "py.typed").exists()
    assert any(folder.glob("*/gpuloader*"))  # The command.
    return json.loads(processes.succeed("-c", CHECK, folder, cwd=folder).stdout)["executor"]


@pytest.mark.parametrize("kind", ["whl", "git"])
def test_it_runs_when_installed_outside_the_checkout(kind, built, tmp_path):
    """The wheel was built from the sdist, so it stands for both."""
    what = f"git+{built.as_uri()}" if kind == "git" else next(built.glob(f"dist/*.{kind}"))
    assert executor_after_installing(what, tmp_path) == "host"


@pytest.mark.skipif(sys.platform == "win32", reason="CC does not choose the compiler on Windows")
def test_it_installs_and_runs_with_no_compiler(built, tmp_path):
    assert executor_after_installing(next(built.glob("dist/*.tar.gz")), tmp_path, {"CC": "no-such-compiler"}) == "torch"


def test_one_wheel_serves_every_python_and_holds_only_the_package(built):
    (wheel,) = built.glob("dist/*.whl")
    assert "-cp310-abi3-" in wheel.name
    assert all(name.startswith("gpuloader") for name in zipfile.ZipFile(wheel).namelist())


def test_the_source_archive_has_the_manual_and_a_changelog_of_its_version(built):
    (path,) = built.glob("dist/*.tar.gz")
    top = path.name.removesuffix(".tar.gz")
    with tarfile.open(path) as archive:
        assert f"{top}/docs/reference.md" in archive.getnames()
        assert f"\n## {top.partition('-')[2]}\n" in archive.extractfile(f"{top}/CHANGELOG.md").read().decode()


LAYERS = [
    *("_types", "_text", "_dtypes", "_errors", "_folders", "_random_states", "_runtime", "_field", "_batch"),
    *(
        "_schema",
        "_storage",
        "_ingest",
        "_saved",
        "_order",
        "_kernels",
        "_gather",
        "_ops",
        "_pipeline",
        "_derived",
        "_compat",
    ),
    *(
        "sources",
        "_dataset",
        "_members",
        "_loader",
        "_preview",
        "transforms",
        "lightning",
        "__init__",
        "_tools",
        "__main__",
    ),
]


def imports_between_layers():
    root = Path(gpuloader.__file__).parent
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *rest in (f"{prefix}{each.name}".split(".") for each in node.names):
                    if package == "gpuloader":
                        yield layer, rest[0] if rest and rest[0] in LAYERS else "__init__"


def test_each_folder_imports_only_those_before_it():
    root = Path(gpuloader.__file__).parent
    assert {path.relative_to(root).with_suffix("").parts[0] for path in root.rglob("*.py")} == set(LAYERS)
    assert [pair for pair in imports_between_layers() if LAYERS.index(pair[0]) < LAYERS.index(pair[1])] == []


def test_only_the_public_classes_import_the_workarounds():
    importers = {layer for layer, imported in imports_between_layers() if imported == "_compat"}
    assert importers == {"_compat", "_dataset", "_loader", "lightning"}


def test_the_architecture_page_lists_the_folders_in_that_order():
    page = (processes.ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    folders = [layer for layer in LAYERS if (Path(gpuloader.__file__).parent / layer).is_dir()]
    assert re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE) == folders
