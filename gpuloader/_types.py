"""Type aliases used across the package."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

Ints: TypeAlias = npt.NDArray[np.int64]
DeviceLike: TypeAlias = torch.device | str | int
