"""A drop-in DataLoader that keeps variable-length data on the GPU and pads each batch in one gather."""

from gpuloader._batch import Batch, TupleBatch
from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, MemoryPlanError
from gpuloader._field import Field
from gpuloader._loader import DataLoader
from gpuloader._preview import preview

__all__ = ["Batch", "DataError", "DataLoader", "Field", "GPUDataset", "MemoryPlanError", "TupleBatch", "preview"]
