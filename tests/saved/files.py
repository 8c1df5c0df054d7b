"""A dataset with one of everything, and taking its file apart with none of gpuloader's code."""

import json
import zlib
from pathlib import Path

import torch

from gpuloader import Field, GPUDataset
from tests.support import oracle

FIELDS = {
    "mel": Field(pad_value=float("-inf"), storage_dtype=torch.float16, pad_to_multiple=4, mask=True),
    "audio": Field(aligned_with="mel", rate=2),
    "target.ids": Field(pad_value=-100, pad_side="left", lengths="n"),
    "target.grid": Field(axis=(0, 1)),
    "spectrum": Field(pad_value=1 - 2j),
    "speaker": Field(device="cpu"),
}


def samples():
    """What version1.safetensors holds, with `FIELDS`. Neither may ever change."""
    return [
        {
            "mel": torch.arange(2.0 * n).view(2, n) / 4,
            "audio": torch.arange(2 * n, dtype=torch.int16),
            "target": {"ids": torch.arange(3 - n), "grid": torch.ones(n, n % 2 + 1, dtype=torch.bool)},
            "spectrum": torch.full((n,), n + 1j, dtype=torch.complex128),
            "pair": (torch.tensor([n, 0.5], dtype=torch.bfloat16), [None, "ʃə", {"a": [1, 2.5, True]}][n - 1]),
            "speaker": torch.tensor(n),
            "path": Path(f"{n}.npy"),
        }
        for n in (1, 2, 3)
    ]


def everything():
    return GPUDataset(samples(), FIELDS, device="cpu")


def assert_alike(found, expected):
    assert len(found) == len(expected)
    assert repr(found.fields) == repr(expected.fields)  # As text, so that NaN equals itself.
    for index in range(len(expected)):
        oracle.assert_same(found[index], expected[index])
    oracle.assert_same(found.batch(range(len(found))), expected.batch(range(len(expected))))


class Parts:
    """A file to change and put together again, with checksums that match, so that only validation can object."""

    def __init__(self, path):
        contents = Path(path).read_bytes()
        start = 8 + int.from_bytes(contents[:8], "little")
        self.header, self.data = json.loads(contents[8:start]), bytearray(contents[start:])
        self.metadata = self.header["__metadata__"]
        self.description = json.loads(self.metadata["gpuloader_dataset"])
        self._spans = {name: slice(*each["data_offsets"]) for name, each in self.header.items() if name[0] != "_"}

    def put(self, name, position, value):
        memoryview(self.data)[self._spans[name]].cast("q" if name.endswith(("offsets", "sizes")) else "B")[position] = (
            value
        )

    def write(self, path, skew=0):
        self.metadata["gpuloader_dataset"] = text = json.dumps(self.description)
        contents = {"gpuloader_dataset": text.encode(), **{name: self.data[span] for name, span in self._spans.items()}}
        self.metadata.update({f"crc32/{name}": f"{zlib.crc32(each):08x}" for name, each in contents.items()})
        header = json.dumps(self.header).encode()
        header += b" " * (-(8 + len(header)) % 64 + skew)
        path.unlink(missing_ok=True)
        path.write_bytes(len(header).to_bytes(8, "little") + header + self.data)
        return path
