"""Datasets over files: folders and globs of arrays, and manifests that name them."""

from gpuloader.sources._read import read

__all__ = ["read"]
