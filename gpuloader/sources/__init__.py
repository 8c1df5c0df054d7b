"""Datasets over files: folders of arrays or recordings, manifests that name them, tar shards and Parquet."""

from gpuloader.sources._read import read

__all__ = ["read"]
