"""NVIDIA's DALI as a peer, with its own operators, its own prefetching, and no copy in or out."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from gpuloader import _runtime
from gpuloader._tools.bench import augmentation, contenders
from gpuloader._tools.bench.chain import EMPHASIS, Chain
from gpuloader._tools.bench.contenders import Contender, Order
from gpuloader._tools.bench.workloads import InMemory, Sample

_DTYPES = (torch.float32, torch.int32, torch.int64)
_RECIPES = ("tacotron2", "vocos", "kaldi")


class _Inputs(NamedTuple):
    """What a pipeline is fed for one batch, and the lengths of the mels that it will make."""

    arrays: list[Any]
    numbers: Sequence[Any] = ()
    lengths: Sequence[int] = ()


def peer(corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Set up a pipeline that pads the corpus's sequences, or that runs its audio chain."""
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        raise NotImplementedError("it is not installed; the package is nvidia-dali-cuda130")
    if not (device.type == "cpu" or _runtime.is_cuda(device)):
        raise NotImplementedError("it runs on the CPU and on CUDA")
    from nvidia import dali

    setting = corpus, batch_size, device
    return _audio(dali, corpus.chain, *setting) if corpus.chain else _padding(dali, *setting)


def _build(
    dali: Any, graph: Callable[[Any, Any], Any], batch_size: int, device: torch.device, *, conditionals: bool = False
) -> Callable[[Iterable[_Inputs]], Iterator[tuple[list[torch.Tensor], _Inputs]]]:
    """Build a pipeline with as many threads as torch has, and return a function that runs an epoch through it.

    `graph` gets the sources of the arrays and of the numbers. With `conditionals`, an `if` there is decided by sample.
    """
    queues: dict[str, Iterator[_Inputs]] = {}  # DALI calls its sources ahead of time, and in any order.

    def arrays() -> Any:
        return next(queues["arrays"]).arrays

    def numbers() -> Any:
        return next(queues["numbers"]).numbers

    options = {"batch_size": batch_size, "num_threads": torch.get_num_threads(), "device_id": device.index}
    pipeline = dali.pipeline_def(enable_conditionals=conditionals, **options)(graph)(arrays, numbers)
    pipeline.build()

    def run(batches: Iterable[_Inputs]) -> Iterator[tuple[list[torch.Tensor], _Inputs]]:
        queues["arrays"], queues["numbers"], delivered = itertools.tee(batches, 3)
        # With no stream, DALI would make the host wait for each batch.
        stream = [_runtime.current_stream(device)] if _runtime.is_cuda(device) else []
        try:
            while True:
                yield [from_dlpack(output.as_tensor()) for output in pipeline.run(*stream)], next(delivered)
        except StopIteration:
            pipeline.reset()

    return run


def _padding(dali: Any, corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    if corpus.augmented:  # DALI has operators of its own for that, so torch's would misrepresent it.
        raise NotImplementedError("it is set up for padding only")
    pads = contenders.pad_values(corpus)
    if not pads or any(corpus[0][name].dtype not in _DTYPES or 0 in corpus.lengths_of(name) for name in pads):
        raise NotImplementedError("it is set up for sequences that are not empty, of float32, int32 or int64")
    columns = [[tensor.numpy() for tensor in corpus.column(name)] for name in pads]

    def graph(arrays: Any, numbers: Any) -> tuple[Any, ...]:
        inputs = dali.fn.external_source(source=arrays, num_outputs=len(columns), no_copy=True)
        placed = zip((each if device.type == "cpu" else each.gpu() for each in inputs), pads.values(), strict=True)
        return tuple(dali.fn.pad(each, fill_value=float(value)) for each, value in placed)

    run = _build(dali, graph, batch_size, device)

    def padded(order: Order, moved: Order) -> Iterator[Sample]:
        lists = map(torch.Tensor.tolist, order)
        for outputs, _ in run(_Inputs([[each[at] for at in indices] for each in columns]) for indices in lists):
            yield dict(zip(pads, outputs, strict=True))

    return contenders.padding_peer(corpus, batch_size, device, padded, corpus.nbytes)


def _audio(dali: Any, chain: Chain, corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Keep clips and noise on the device as float32. The host draws each clip's few numbers, so it knows the sizes."""
    if chain.name not in _RECIPES:
        raise NotImplementedError(f"it is set up for the recipes {', '.join(_RECIPES)}")
    recipe, settings, generator = chain.recipe, chain.augmentation, torch.Generator()
    fn, backend = dali.fn, "cpu" if device.type == "cpu" else "gpu"
    noise = settings.noise(corpus.column("audio")) if settings else []
    clips, recordings = (
        [each.numpy() if device.type == "cpu" else each.to(device) for each in tensors]
        for tensors in (corpus.column("audio"), map(torch.from_numpy, noise))
    )

    def inputs_for(indices: torch.Tensor) -> _Inputs:
        waves = [clips[index] for index in indices.tolist()]
        if settings is None:
            return _Inputs([waves], [], [chain.frames_in(len(wave)) for wave in waves])
        draws = [settings.draw(noise) for _ in waves]
        rates = [round(chain.rate * draw.speed) for draw in draws]
        steps = [-(-len(wave) * chain.rate // rate) for wave, rate in zip(waves, rates, strict=True)]
        levels = [draw.level * (draw.recording >= 0) for draw in draws]
        windows = [
            recordings[draw.recording][draw.start : draw.start + (count if draw.recording >= 0 else 1)]
            for draw, count in zip(draws, steps, strict=True)
        ]
        lengths = [chain.frames_in(count) for count in steps]
        anchors, shapes = zip(*(_regions(count, recipe.n_mels) for count in lengths), strict=True)
        return _Inputs([waves, windows], [np.array(x, np.float32) for x in (rates, levels, anchors, shapes)], lengths)

    def log_mel(wave: Any) -> Any:
        if recipe.emphasis:
            wave = fn.preemphasis_filter(wave, preemph_coeff=EMPHASIS)
        # Kaldi's window comes without its first step, which is zero.
        window = chain.window
        spectrum = fn.spectrogram(
            wave,
            nfft=recipe.n_fft,
            window_length=recipe.win_length,
            window_step=recipe.hop_length,
            window_fn=window.tolist(),
            center_windows=recipe.frames == "centred",
            power=1 if recipe.under_root else 2,
            layout="tf",  # The faster, so bins first is left as a transposed view.
        )
        mel = fn.mel_filter_bank(
            spectrum,
            sample_rate=float(chain.rate),
            nfilter=recipe.n_mels,
            freq_low=float(recipe.f_min),
            freq_high=float(recipe.f_max),
            mel_formula="slaney" if recipe.filters == "slaney" else "htk",
            normalize=recipe.filters == "slaney",
        )
        return fn.to_decibels(mel, multiplier=math.log(10), reference=1.0, cutoff_db=math.log(recipe.floor))

    def plain(arrays: Any, numbers: Any) -> Any:
        (wave,) = fn.external_source(source=arrays, num_outputs=1, no_copy=True, device=backend)
        return fn.pad(log_mel(wave), fill_value=0.0)

    def augmented(arrays: Any, numbers: Any) -> Any:
        wave, window = fn.external_source(source=arrays, num_outputs=2, no_copy=True, device=backend)
        rate, level, anchors, shapes = fn.external_source(source=numbers, num_outputs=4)
        # DALI splits the batch at each `if`, so a clip pays only for what it drew.
        if rate != chain.rate:
            wave = fn.audio_resample(wave, in_rate=rate, out_rate=float(chain.rate))
        if level > 0:
            power = fn.reductions.mean_square(wave) / fn.reductions.mean_square(window)
            wave = wave + window * (dali.math.sqrt(power) * level)
        mel = fn.normalize(log_mel(wave), axis_names="t", epsilon=augmentation.EPS)
        return fn.pad(fn.erase(mel, anchor=anchors, shape=shapes, axis_names="tf"), fill_value=0.0)

    run = _build(dali, augmented if settings else plain, batch_size, device, conditionals=settings is not None)

    def epoch() -> Iterator[Sample]:
        for (mel,), inputs in run(map(inputs_for, contenders.shuffled(len(corpus), batch_size, generator))):
            yield {"mel": mel.movedim(1, 1 + chain.time_axis), "mel_lengths": torch.tensor(inputs.lengths)}

    note = "DALI resamples by its default filter, which is shorter than ours, and leaves each frame's mean in."
    return Contender(epoch, corpus.nbytes, generator, note if settings else None)


def _regions(frames: int, bins: int) -> tuple[list[int], list[int]]:
    """Draw SpecAugment's masks as `fn.erase` takes them: each mask's first frame and bin, and its size in both."""
    bands, stretches = augmentation.spans(bins, frames)
    boxes = [(slice(0, frames), band) for band in bands] + [(stretch, slice(0, bins)) for stretch in stretches]
    return [side.start for box in boxes for side in box], [side.stop - side.start for box in boxes for side in box]
