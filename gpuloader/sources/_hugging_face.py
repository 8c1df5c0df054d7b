"""Decoding the `Audio` columns of a Hugging Face `Dataset` as `read` would, with no need for torchcodec."""

import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuloader._errors import DataError
from gpuloader._ingest.columns import is_stock
from gpuloader._ingest.rates import audio_features
from gpuloader.sources._audio import Channel, Decoder, Waveform
from gpuloader.sources._cells import excerpt
from gpuloader.sources._opening import File, NotDamage
from gpuloader.sources._paths import NOT_A_PATH


def with_waveforms(dataset: Any) -> Any:
    """Return the dataset with waveforms in each `Audio` column, or the dataset itself if it has no such column."""
    if is_stock(dataset, "torch.utils.data", "Subset"):
        inner = with_waveforms(dataset.dataset)
        return dataset if inner is dataset.dataset else Subset(inner, dataset.indices)
    if is_stock(dataset, "torch.utils.data", "ConcatDataset"):
        parts = list(map(with_waveforms, dataset.datasets))
        return dataset if list(map(id, parts)) == list(map(id, dataset.datasets)) else ConcatDataset(parts)
    for name, declared in audio_features(dataset).items():
        if "decode_example" not in vars(declared) and len(dataset):
            decoder = _decoder(dataset, name, declared)
            feature = dataclasses.replace(declared, sampling_rate=decoder.sample_rate)
            # The library calls this method for each cell, whatever the format, and copies and pickles it along.
            feature.decode_example = functools.partial(_decoded, decoder, name)
            dataset = dataset.cast_column(name, feature)
    return dataset


def _decoder(dataset: Any, name: str, declared: Any) -> Decoder:
    """Return a decoder for the rate that a column declares, or else for that of its first recording."""
    count = getattr(declared, "num_channels", None)
    channel: Channel = None if count is None else "mean" if count == 1 else "all"
    if declared.sampling_rate is not None:
        return Decoder.resampling(declared.sampling_rate, channel)
    return Decoder.starting_with(*_file_in(name, dataset.with_format("arrow")[0][name][0].as_py() or {}), channel)


def _decoded(decoder: Decoder, name: str, cell: Mapping[str, Any], **_: Any) -> Waveform:
    try:
        return decoder.waveform(decoder.decode(*_file_in(name, cell)))
    except NotDamage as error:
        raise DataError(
            f"{error} That option is for sources.read, which takes what Dataset.to_parquet writes. Or declare what "
            f"you want, as in cast_column({name!r}, Audio(sampling_rate=16000, num_channels=1))."
        ) from None


def _file_in(name: str, cell: Mapping[str, Any]) -> tuple[File, str]:
    """Return a cell's bytes, or else its path, with what errors call it."""
    data, path = cell.get("bytes"), cell.get("path")
    label = f"column {name!r}" + (f", {excerpt(path)}" if path else "")
    if data is not None:
        return functools.partial(io.BytesIO, data), label
    if not path or NOT_A_PATH.match(path):
        raise DataError(f"{label}: it has no bytes and no path on the disk, and no address is fetched. Download it.")
    return path, label
