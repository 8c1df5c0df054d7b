"""`preview`: a batch as an HTML table, with a line for each sample and a column for each sequence."""

import base64
import html
import io
import os
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._batch import PLAIN, Geometry, TupleBatch
from gpuloader._dtypes import short_name
from gpuloader._errors import DataError
from gpuloader._ops.contents import Contents
from gpuloader._ops.padding import batch_first
from gpuloader._ops.seq import Seq
from gpuloader._ops.taking import take
from gpuloader._text import counted, plain

_MOST_SAMPLES, _MOST_SECONDS, _MOST_CHARACTERS, _MOST_NUMBERS = 32, 30, 400, 16
_PIXELS = 640, 72
_STYLE = """<style>
.gpuloader { font: 13px/1.35 system-ui, sans-serif; color: #222; background: #fff; padding: 4px }
.gpuloader table { border-collapse: collapse; table-layout: fixed; width: 100% }
.gpuloader tr :is(th, td) { padding: 5px 8px; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top;
  background: #fff; color: #222; overflow-wrap: anywhere }
.gpuloader thead th { position: sticky; top: 0; z-index: 1 }
.gpuloader small { color: #666; font-weight: normal }
.gpuloader mark { color: #b00; background: none; font-weight: bold }
.gpuloader .steps { display: flex; height: 72px }
.gpuloader .steps.strip { height: 16px; image-rendering: pixelated }
.gpuloader .steps img { height: 100%; min-width: 1px; margin: 0 }
.gpuloader .padding { background: repeating-linear-gradient(135deg, #bbb 0 1px, #f4f4f4 1px 6px) }
.gpuloader audio { display: block; width: 100%; height: 26px }
</style>"""


class Page(NamedTuple):
    """HTML that needs no other file, and that a notebook displays."""

    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "<a preview: show it in a notebook, or pass preview a path>"

    def save(self, path: str | os.PathLike[str]) -> None:
        head = '<!DOCTYPE html>\n<meta charset="utf-8">\n<title>gpuloader preview</title>\n'
        Path(path).write_text(head + self.html, encoding="utf-8")


def preview(batch: Any, path: str | os.PathLike[str] | None = None, *, sample_rate: int | None = None) -> Page:
    """Show a batch's first 32 samples: each sequence as a picture with its padding marked, and other fields as text.

    A notebook displays the result. Drawing needs matplotlib, which the extra `plot` installs.

    Args:
        batch: A padded or packed batch, or one in rows, on any device.
        path: An HTML file to write, which holds the pictures and the sound.
        sample_rate: The rate in Hz at which to play waveforms. Defaults to the rate that the dataset has for each
            field. A waveform whose rate is unknown gets no player.
    """
    if sample_rate is not None and not (isinstance(sample_rate, int | np.integer) and 0 < sample_rate < 2**24):
        raise DataError(f"sample_rate must be a positive integer, in Hz; found {sample_rate!r}")
    page = page_of(batch, sample_rate, [str(number) for number in range(_MOST_SAMPLES)])
    if path is not None:
        page.save(path)
    return page


def page_of(batch: Any, sample_rate: int | None, titles: Sequence[str]) -> Page:
    """Return the page of a batch's first samples, one for each of `titles`."""
    if isinstance(batch, tuple | list):
        batch = batch._asdict() if hasattr(batch, "_asdict") else TupleBatch(batch)
    contents = Contents(batch, {})
    for name, value in contents.values.items():
        is_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        contents.values[name] = torch.tensor(value.copy(), device="cpu") if is_numpy else value
    seqs = {name: seq for name in contents.values if (seq := _sequence(contents, name)) is not None}
    described = {key for name in seqs for key, _ in contents.descriptions(name)}
    fields = {name: value for name, value in contents.values.items() if name not in described}
    counts = {name: len(seqs[name].lengths) if name in seqs else _count(value) for name, value in fields.items()}
    count = next((each for each in (*map(counts.get, seqs), *counts.values()) if each is not None), 0)
    shown = min(count, len(titles))

    notes = [counted(count, "sample") + (f", of which the first {shown} are shown." if shown < count else ".")]
    notes.append("Padding is hatched, and a field has one scale for all samples.")
    head, lines = ["<th>sample</th>"], [[f"<b>{_text(title)}</b>"] for title in titles[:shown]]
    for name, value in fields.items():
        shape = f"{short_name(value.dtype)} {list(value.shape)}" if torch.is_tensor(value) else ""
        if counts[name] != count:
            notes.append(f"<br><b>{_text(name)}</b>: {shape or _text(value)}")
        elif (seq := seqs.get(name)) is None:
            for line, each in zip(lines, value, strict=False):
                line[0] += f"<div><small>{_text(name)}:</small> {_text(each.tolist() if shape else each)}</div>"
        else:
            unmarked = ", drawn whole" if seq.geometry.kind == "whole" else ""
            rate = sample_rate or seq.geometry.sample_rate or 0
            is_sound = _is_sound(seq, rate or 8000)
            rate *= is_sound
            head.append(f"<th>{_text(name)} <small>{shape}{f', {rate:,} Hz' * bool(rate)}{unmarked}</small></th>")
            for line, cell in zip(lines, _drawn(seq, shown, rate), strict=True):
                line.append(cell)
            if is_sound and not rate:
                notes.insert(2, f"To hear {_text(repr(name))}, pass sample_rate=.")
    body = "".join(f"<tr><td>{'</td><td>'.join(line)}</td></tr>\n" for line in lines)
    table = f'<table style="min-width:{220 * len(head)}px"><thead><tr>{"".join(head)}</tr></thead>\n{body}</table>'
    # The other two classes keep a notebook from reading the text between dollar signs as a formula.
    return Page(f'{_STYLE}\n<div class="gpuloader tex2jax_ignore mathjax_ignore"><p>{" ".join(notes)}</p>{table}</div>')


def _count(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None


def _sequence(contents: Contents, name: str) -> Seq | None:
    """Return a field that is to be drawn, or None. An array whose lengths are not known is drawn whole."""
    values, geometry = contents.values[name], contents.geometries.get(name, PLAIN)
    if not isinstance(values, torch.Tensor) or geometry.kind != "array":
        return None
    if geometry.time_axis is None:
        if values.ndim < 2 or not len(values):
            return None
        if values.ndim == 2 and contents.descriptions(name):
            geometry = Geometry(0, 1)
        elif values[0].numel() <= _MOST_NUMBERS:
            return None
    if geometry.time_axis is not None and values.ndim > max(geometry.time_axis, geometry.batch_axis or 0):
        try:
            return take(contents, name, geometry, None).on_host(name)
        except DataError:
            pass
    if geometry.is_packed or values.ndim < 2:
        return None
    batch_axis, time_axis = geometry.batch_axis or 0, -1 if geometry.time_axis is None else geometry.time_axis
    lengths = np.full(values.shape[batch_axis], values.shape[time_axis])
    return Seq(values, lengths, Geometry(batch_axis, time_axis, kind="whole"))


def _is_sound(seq: Seq, sample_rate: int) -> bool:
    """Return whether a field may be a waveform: floats in a few channels, at least a tenth of a second long."""
    values = batch_first(seq.tensor, seq.geometry)
    is_long = seq.host_lengths.max(initial=0) * 10 >= sample_rate
    return bool(values.is_floating_point() and is_long and values.shape[2:].numel() <= 8)


def _drawn(seq: Seq, shown: int, rate: int) -> list[str]:
    """Return the cells of a sequence's first samples, with players unless the sample `rate` is 0."""
    values, width = batch_first(seq.tensor.detach(), seq.geometry), max(seq.width, 1)
    is_integer = not (values.is_floating_point() or values.is_complex())
    lengths = seq.host_lengths[:shown]
    steps = values.reshape(values.shape[:2].numel(), values.shape[2:].numel())
    steps = steps.abs() if steps.is_complex() else steps
    starts = seq.flat_starts()
    samples = [steps[start : start + n].cpu().double().numpy() for start, n in zip(starts, lengths, strict=False)]
    finite = [each[np.isfinite(each)] for each in samples]
    extremes = [extreme for each in finite if each.size for extreme in (each.min(), each.max())] or [0]
    if seq.geometry.batch_axis is not None:
        before = starts[:shown] - np.arange(shown) * seq.width
        after = seq.width - before - lengths
    else:  # A row's padding is shown after its last sample.
        ends = starts + seq.host_lengths
        before, after = 0 * lengths, (np.append(starts[1:], len(steps)) - ends)[:shown]
    full = max(int((before + lengths + after).max(initial=0)), 1)

    cells = []
    for at, sample in enumerate(samples):
        facts = [counted(len(sample), "step") + (f", {len(sample) / rate:.2f} s" if rate else "")]
        if seq.geometry.in_rows:
            facts.append(f"row {starts[at] // width} from {starts[at] % width:,}")
        if padding := before[at] + after[at]:
            facts.append(f"padding {padding:,}")
        if finite[at].size and not is_integer:
            facts.append(f"values {finite[at].min():.3g} to {finite[at].max():.3g}")
        if finite[at].size < sample.size:
            facts.append(f"<mark>{sample.size - finite[at].size:,} NaN or Inf</mark>")
        spans = [f'style="width:{100 * each[at] / full:.2f}%"' for each in (before, lengths, after)]
        is_line = not is_integer and (rate > 0 or sample.shape[1] == 1)
        picture = _picture(sample, min(extremes), max(extremes), is_line=is_line) if sample.size else ""
        cell = f'<div class="steps{" strip" * (is_integer and sample.shape[1] == 1)}">'
        cell += f'<i class="padding" {spans[0]}></i>{picture and f"<img {spans[1]} src={picture}>"}'
        cell += f'<i class="padding" {spans[2]}></i></div><small>{" · ".join(facts)}</small><br>'
        if rate and len(sample):
            cell += f"<audio controls src={_sound(sample, rate)}></audio>"
        if is_integer and sample.shape[1] == 1:
            numbers = steps[starts[at] : starts[at] + min(len(sample), _MOST_NUMBERS), 0].tolist()
            cell += " ".join(str(int(each)) for each in numbers) + " …" * (len(sample) > _MOST_NUMBERS)
        cells.append(cell)
    return cells


def _picture(sample: np.ndarray[Any, Any], low: float, high: float, *, is_line: bool) -> str:
    """Return a PNG of a sample's `[T, features]`: the outline of a line, or else a heat map. NaN and Inf are red."""
    try:
        from matplotlib import colormaps, image
    except ImportError:
        raise ImportError("preview needs matplotlib: run `pip install matplotlib`") from None
    scaled = (np.where(np.isfinite(sample), sample, np.nan) - low) / ((high - low) or 1)
    edges = np.linspace(0, len(scaled), min(len(scaled), _PIXELS[0]), endpoint=False).astype(int)
    if is_line:
        bottom = np.minimum.reduceat(scaled.min(1), edges) * (_PIXELS[1] - 1)
        top = np.maximum.reduceat(scaled.max(1), edges) * (_PIXELS[1] - 1)
        heights = np.arange(_PIXELS[1])[:, None]
        pixels = np.where(np.isnan(top), np.nan, 0.08 + 0.72 * ((heights > bottom - 1) & (heights < top + 1)))
    else:
        pixels = (np.add.reduceat(scaled, edges) / np.diff(edges, append=len(scaled))[:, None]).T
        pixels = pixels[:: -(-len(pixels) // _PIXELS[0])]
    colours = colormaps["Blues" if is_line else "viridis"].with_extremes(bad="red")
    image.imsave(file := io.BytesIO(), pixels, vmin=0, vmax=1, cmap=colours, origin="lower", format="png")
    return _inline("image/png", file)


def _sound(sample: np.ndarray[Any, Any], sample_rate: int) -> str:
    """Return a WAV of a sample's start, in one channel. A sample that exceeds full scale is scaled down to fit."""
    mono = np.nan_to_num(sample[: _MOST_SECONDS * sample_rate], posinf=0, neginf=0).mean(1)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, 0, "NONE", ""))
        sound.writeframes((mono * 32767 / max(1, np.abs(mono).max())).round().astype(np.int16).tobytes())
    return _inline("audio/wav", file)


def _inline(kind: str, file: io.BytesIO) -> str:
    return f'"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"'


def _text(value: Any) -> str:
    """Return a user's value as HTML that shows it, cut if it is long."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return html.escape(plain(text[:_MOST_CHARACTERS]) + " …" * (len(text) > _MOST_CHARACTERS))
