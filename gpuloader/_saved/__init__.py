"""Datasets as files. docs/saved-datasets.md specifies the format: what a release has written, every later one reads."""
