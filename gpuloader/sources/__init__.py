"""Datasets over files: folders and globs of arrays or recordings, and manifests that name them."""

from gpuloader.sources._read import read

__all__ = ["read"]
