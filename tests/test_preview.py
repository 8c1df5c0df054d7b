"""`preview`, read back from its HTML."""

import base64
import io
import re
import sys
import wave
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset, preview
from gpuloader.sources import read
from gpuloader.transforms import CausalLM, Crop, SpeedPerturb

image = pytest.importorskip("matplotlib.image")
LENGTHS = (900, 0, 300, 1200)


class Page(HTMLParser):
    """`lines[sample][column]` has a cell's text, and the attributes of its elements by tag."""

    def __init__(self, batch, **options):
        super().__init__()
        self.lines, self.tags, self.html = [], set(), preview(batch, **options)._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.lines.append([])
        elif tag == "td":
            self.lines[-1].append({"text": ""})
        elif self.lines and self.lines[-1]:
            self.lines[-1][-1].setdefault(tag, []).append(dict(attributes))

    def handle_endtag(self, tag):
        if tag == "thead":
            self.lines.clear()

    def handle_data(self, text):
        if self.lines and self.lines[-1]:
            self.lines[-1][-1]["text"] += text


def file_in(element):
    return io.BytesIO(base64.b64decode(element["src"].partition(";base64,")[2]))


def heard(cell):
    with wave.open(file_in(cell["audio"][0])) as sound:
        return sound.getframerate(), np.frombuffer(sound.readframes(10**9), "<i2") / 32767


def widths(cell):
    """The percentages of the padding before, the picture and the padding after."""
    before, after = cell["i"]
    return [float(re.search(r"[\d.]+", each["style"])[0]) for each in (before, *cell.get("img", ()), after)]


def clips():
    generator = torch.Generator().manual_seed(0)
    return [{"audio": torch.rand(n, generator=generator) - 0.5, "number": at} for at, n in enumerate(LENGTHS)]


@pytest.mark.parametrize(
    ("field", "options", "third"),
    [
        (Field(pad_value=9), {}, [0, 25, 75]),
        (Field(pad_side="left", mask=True), {}, [75, 25, 0]),
        (Field(batch_first=False, pad_to=1500), {}, [0, 20, 80]),
        (Field(layout="packed"), {}, [0, 25, 0]),
        (Field(), {"row_length": 1500}, None),
    ],
)
def test_each_sample_is_heard_without_its_padding_which_is_marked(field, options, third):
    (batch,) = DataLoader(GPUDataset(given := clips(), {"audio": field}), 4, **options)
    page = Page(batch, sample_rate=8000)
    assert len(page.lines) == 4
    for number, (text, cell) in zip(batch.number.tolist(), page.lines, strict=True):
        assert f"number: {number}" in text["text"]
        assert cell["text"].startswith(f"{LENGTHS[number]:,} steps")
        if LENGTHS[number]:
            assert heard(cell)[0] == 8000
            np.testing.assert_allclose(heard(cell)[1], given[number]["audio"], atol=2e-5)
    if third:
        assert widths(page.lines[2][1]) == third
    else:
        assert sum(int(each) for each in re.findall(r"padding (\d+)", page.html)) == 2 * 1500 - sum(LENGTHS)
        assert "row 1 from 0" in page.html


def test_a_batch_is_heard_at_its_datasets_rate_unless_another_is_given(tmp_path):
    for number, length in enumerate((3000, 2000)):
        with wave.open(str(tmp_path / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 11025, 0, "NONE", ""))
            sound.writeframes(np.arange(length, dtype="<i2").tobytes())
    data = GPUDataset(source := read(tmp_path, audio=True), progress=False)
    steps = [SpeedPerturb(), Crop("audio", 1500), dict]
    loaders = [
        DataLoader(source, 2, sort_within_batch="audio"),
        DataLoader(data, 2, transform=steps),
        DataLoader(data + data, 2, row_length=5000),
        DataLoader(data, 2, outputs={"x": "audio", "n": "audio_lengths"}),
    ]
    for batch in (data.batch([0, 1]), *(next(iter(each)) for each in loaders)):
        assert heard(Page(batch).lines[0][1])[0] == 11025
    assert heard(Page(batch, sample_rate=8000).lines[0][1])[0] == 8000


@pytest.mark.parametrize("axis", [0, 1])
def test_a_picture_has_time_across_and_the_first_feature_at_the_bottom(axis):
    mel = torch.zeros(5, 3, dtype=torch.bfloat16)
    mel[4, 0], mel[1, 2] = 1, torch.nan
    data = GPUDataset([{"mel": each.movedim(0, axis)} for each in (mel, mel[:2], mel.repeat(2, 1))])
    cell = Page(data.batch([0, 1, 2]), sample_rate=8000).lines[0][1]
    pixels = image.imread(file_in(cell["img"][0]))
    assert np.argwhere((pixels != pixels[0, 0]).any(2)).tolist() == [[0, 1], [2, 4]]
    assert pixels[0, 1].tolist() == [1, 0, 0, 1]
    assert "1 NaN or Inf" in cell["text"]
    assert "audio" not in cell


def test_users_text_stays_text_in_one_file(tmp_path):
    text = '<script>alert("é")</script> &amp; $x$ \udc80\x1b'
    batch = {"<u>": [text, "x" * 10**6], "<s>": torch.ones(2, 900), "<em>": "<h1>"}
    page = Page(batch, path=tmp_path / "page.html")
    assert not page.tags & {"script", "u", "s", "em", "h1"}
    assert page.lines[0][0]["text"].endswith(r'<u>: <script>alert("é")</script> &amp; $x$ \udc80\x1b')
    written = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert written.endswith(page.html)
    assert len(written) < 10_000
    assert set(re.findall(r'(?:src|href)="?(\w+)', written)) == {"data"}


def test_many_samples_and_long_or_loud_sounds_are_bounded():
    page = Page({"audio": torch.ones(40, 1) * torch.linspace(0, 4, 3100)}, sample_rate=100)
    assert (len(page.lines), "40 samples, of which the first 32" in page.html) == (32, True)
    np.testing.assert_allclose(heard(page.lines[0][1])[1], np.linspace(0, 1, 3000), atol=1e-4)


def test_without_a_rate_the_page_asks_for_one():
    page = Page(GPUDataset(clips()).batch([0, 3]))
    assert "audio" not in page.tags
    assert "pass sample_rate=" in page.html
    with pytest.raises(DataError, match="sample_rate must be"):
        preview({}, sample_rate=0.5)


def test_other_batches():
    tokens = GPUDataset([{"input_ids": [2**40 + 1] * n} for n in (20, 30)])
    pairs = GPUDataset([(torch.ones(n, 2), 1) for n in (20, 30)])
    squares = [{"a": {"b": torch.ones(n, n, dtype=torch.complex64)}} for n in (20, 30)]
    nested = GPUDataset(squares, {"a.b": Field(axis=(0, 1))})
    rows = DataLoader(tokens, 2, row_length=32, outputs=("input_ids",))
    batches = [
        *(data.batch([0, 1]) for data in (tokens, pairs, nested)),
        *(tokens.batch([0, 1]).numpy(), dict(tokens.batch([0, 1])), list(pairs.batch([0, 1])), *rows),
        *(torch.ones(2, 50, requires_grad=True), CausalLM()(tokens.batch([0, 1]))),
    ]
    for batch in batches:
        assert [len(line[1]["img"]) for line in Page(batch).lines] == [1, 1]
    assert f"{2**40 + 1} " in Page(batches[0]).lines[0][1]["text"]
    assert widths(Page(batches[4]).lines[0][1]) == [0, 66.67, 33.33]
    assert "drawn whole" in Page(batches[1]).html
    assert Page(tokens.batch([])).lines == Page({}).lines == []


def test_the_error_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        preview(torch.ones(1, 50))
