"""Augmentation and normalisation of whole batches, on their device and aware of each sample's length.

Each is a callable from batch to batch, for `DataLoader(transform=[...])`. It works on any layout of a field with one
ragged axis, leaves padding and the batch it was given as they were, and never makes the host wait.
"""

from gpuloader.transforms._features import Normalize, SpecAugment

__all__ = ["Normalize", "SpecAugment"]
