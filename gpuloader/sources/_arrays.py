"""Loading one array file of any kind, with every failure a `DataError` that names it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from gpuloader._errors import DataError
from gpuloader.sources._npy import DAMAGE_ADVICE, BadFile, load_npy, load_npz
from gpuloader.sources._pt import load_pt

_LOADERS = {"npy": load_npy, "npz": load_npz, "pt": load_pt}
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class ArrayLoader:
    allow_pickle: bool
    folder: str = dataclasses.field(default_factory=os.getcwd)
    """Relative paths keep their meaning if the process later changes its directory."""

    def __call__(self, path: str) -> Any:
        kind = path.rpartition(".")[2].lower()
        try:
            with open(os.path.join(self.folder, path), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                if not size:
                    raise BadFile(f"it is empty. {DAMAGE_ADVICE}")
                if file.peek().startswith(_LFS_POINTER):
                    raise BadFile("it is a Git LFS pointer. Fetch the data with `git lfs pull`.")
                contents = _LOADERS[kind](file, size, self.allow_pickle)
            if isinstance(contents, Mapping) and not contents:
                raise BadFile(f"it holds no arrays. {DAMAGE_ADVICE}")
            return contents
        except BadFile as bad:
            raise DataError(f"{path}: {bad}") from None
        except (FileNotFoundError, PermissionError) as error:
            raise DataError(f"{path}: it cannot be opened ({error.strerror}).") from None
        except MemoryError:
            raise
        except Exception as error:  # Given damaged bytes, the parsers of zip, pickle and Python raise almost anything.
            detail = str(error).partition("\n")[0][:200] or type(error).__name__
            problem = f"it is truncated, damaged or not a .{kind} file ({detail})."
            raise DataError(f"{path}: {problem} {DAMAGE_ADVICE}") from error
