"""How each well-known project computes its log-mels, and the checks of the sizes that a user changes."""

import dataclasses
from typing import Any

import numpy as np

from gpuloader._errors import DataError, unknown_name
from gpuloader._kernels.recipe import Recipe, filters_of

_FRAME_SIZES, _FILTER_SIZES = ("n_fft", "win_length", "hop_length"), ("n_mels", "f_min", "f_max")
TINY = 1e-30
"""A number to add under a square root. It is too small to show, but gives silence a gradient."""

_KALDI = Recipe(
    *(None, 0.025, 0.010),
    f_min=20,
    window="povey",
    filters="kaldi",
    emphasis="frame",
    floor=2**-23,
    time_first=True,
)
RECIPES = {
    "tacotron2": Recipe(1024, 1024, 256, f_max=8000, under_root=TINY, floor=1e-5),
    "hifigan": Recipe(1024, 1024, 256, f_max=8000, frames="between hops", under_root=1e-9, floor=1e-5),
    "vits": Recipe(1024, 1024, 256, frames="between hops", under_root=1e-6, floor=1e-5),
    "vocos": Recipe(1024, 1024, 256, 100, filters="htk", under_root=TINY, floor=1e-7),
    "whisper": Recipe(400, 400, 160, frames="centred but the last", extent=30 * 16_000, floor=1e-10, scaling="whisper"),
    "kaldi": dataclasses.replace(_KALDI, frames="inside", gain=32768),
    "lhotse": dataclasses.replace(_KALDI, frames="nearest", edges="mirror", f_max=-400),
    "nemo": Recipe(
        *(512, 400, 160),
        frames="centred but the last",
        edges="zeros",
        window="symmetric hann",
        emphasis="waveform",
        offset=2**-24,
        scaling="each bin",
    ),
}
"""Here a length that is a float is in seconds, an `f_max` up to 0 counts from half the sample rate, and an `n_fft` of
None is the window's length, rounded up to a power of two."""


def recipe_of(name: str, sample_rate: int, sizes: dict[str, Any], has_filters: bool = True) -> Recipe:
    """Return the named recipe with the user's sizes, every length in steps, and `f_max` in hertz."""
    known = (*_FRAME_SIZES, *_FILTER_SIZES) if has_filters else _FRAME_SIZES
    if name not in RECIPES:
        raise DataError(unknown_name("recipe", name, RECIPES))
    for size, value in {"sample_rate": sample_rate, **sizes}.items():
        if size not in (*known, "sample_rate"):
            raise DataError(unknown_name("size", size, known))
        in_hertz = size.startswith("f_")
        kinds = (int, float, np.integer, np.floating) if in_hertz else (int, np.integer)
        if (size, value) != ("f_max", None) and not (isinstance(value, kinds) and value >= (size != "f_min")):
            wanted = "a frequency in hertz" if in_hertz else "a positive integer"
            raise DataError(f"{size} must be {wanted}; found {value!r}")
    if name == "whisper" and sample_rate != 16_000:
        raise DataError(f"Whisper takes 16 kHz audio, not {sample_rate} Hz. Read the files with sample_rate=16000.")
    recipe = dataclasses.replace(RECIPES[name], **sizes)
    window, hop = (
        int(n * sample_rate + 1e-6) if type(n) is float else int(n) for n in (recipe.win_length, recipe.hop_length)
    )
    if "win_length" not in sizes and RECIPES[name].win_length == RECIPES[name].n_fft:
        window = int(recipe.n_fft)
    n_fft, f_max = int(recipe.n_fft or 1 << (window - 1).bit_length()), recipe.f_max or 0
    f_max = f_max if f_max > 0 else sample_rate / 2 + f_max
    recipe = dataclasses.replace(
        recipe, n_fft=n_fft, win_length=window, hop_length=hop, f_max=f_max, sample_rate=sample_rate
    )
    if not has_filters:
        recipe = dataclasses.replace(recipe, filters=None, n_mels=n_fft // 2 + 1, scaling=None)
    _check(recipe)
    return recipe


def _check(recipe: Recipe) -> None:
    if not 1 < recipe.win_length <= recipe.n_fft or not recipe.hop_length:
        raise DataError(f"win_length must be from 2 to n_fft, which is {recipe.n_fft}; found {recipe.win_length}")
    if recipe.filters is None:
        return
    if not recipe.f_min < recipe.f_max <= recipe.sample_rate / 2:
        raise DataError(
            f"the filters run from {recipe.f_min:g} to {recipe.f_max:g} Hz, but audio at {recipe.sample_rate} Hz has "
            f"nothing above {recipe.sample_rate / 2:g}. Pass an f_max up to that, and above f_min."
        )
    # Kaldi's makers allow empty filters, and AST and BEATs were trained with one.
    if recipe.filters != "kaldi" and (empty := int((~filters_of(recipe).any(0)).sum())):
        raise DataError(
            f"{empty} of the {recipe.n_mels} filters fall between the bins of an FFT of {recipe.n_fft}, and would be "
            "empty. Pass a lower n_mels, or a higher n_fft."
        )
