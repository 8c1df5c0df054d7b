"""`transform`, and the built-in transforms."""

import pickle

import pytest
import torch

from gpuloader import Batch, DataError, DataLoader, Field, GPUDataset, TupleBatch
from gpuloader.transforms import Normalize, SpecAugment, rng
from tests.support import corpora, oracle

LENGTHS = (50, 1, 23, 0, 37)
PAD = -11.5
layouts = pytest.mark.parametrize(
    "layout", [{}, {"pad_side": "left"}, {"batch_first": False}, {"layout": "packed"}], ids=str
)
axes = pytest.mark.parametrize("axis", [0, 1])


def mels():
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(length, 8, generator=generator) * 5 + 1 for length in LENGTHS]


def through(transform, axis=0, layout=None, **options):
    """Each transformed sample as `[T, 8]`, once the padding is shown to be untouched."""
    layout = layout or {}
    field = Field(axis=axis, **layout, **({} if "layout" in layout else {"pad_value": PAD}))
    data = GPUDataset([mel.movedim(0, axis) for mel in mels()], {"data": field}, device="cpu")
    (batch,) = DataLoader(data, 5, transform=transform, **options)
    assert batch.is_contiguous()
    if "layout" in layout:
        return list(batch.movedim(axis, 0).split(LENGTHS))
    rows = batch.transpose(0, 1) if "batch_first" in layout else batch.movedim(1 + axis, 1)
    assert (rows == PAD).sum() == 8 * sum(50 - length for length in LENGTHS)
    return [row[50 - n :] if "pad_side" in layout else row[:n] for row, n in zip(rows, LENGTHS, strict=True)]


@layouts
@axes
def test_normalize_each_utterance(axis, layout):
    for found, mel in zip(through(Normalize(), axis, layout), mels(), strict=True):
        centred = mel - mel.mean(0)
        torch.testing.assert_close(found, centred / (centred.square().mean(0) + 1e-5).sqrt())


@layouts
@axes
def test_normalize_with_given_statistics(axis, layout):
    mean = torch.arange(8.0)
    oracle.assert_same(through(Normalize(mean=mean, std=2), axis, layout), [(mel - mean) / 2 for mel in mels()])


def test_normalize_sums_half_precision_in_float32_and_ignores_infinite_padding():
    samples = [{"x": torch.tensor([300.0, 100.0] * n).half()} for n in (1, 500)]
    batch = GPUDataset(samples, {"x": Field(pad_value=float("-inf"))}).batch([0, 1])
    result = Normalize("x")(batch)
    assert (result.x.dtype, result.x[:, :3].tolist()) == (torch.float16, [[1, -1, float("-inf")], [1, -1, 1]])
    assert batch.x[0, 0] == 300


@layouts
@axes
def test_specaugment_gives_the_same_masks_in_every_layout(axis, layout):
    augment = SpecAugment(freq_width=3, time_ratio=0.5)
    oracle.assert_same(through(augment, axis, layout, seed=4), through(augment, seed=4))


def test_specaugment_masks_one_span_of_each_kind_inside_each_sample():
    augment = SpecAugment(freq_masks=1, freq_width=3, time_masks=1, time_width=9, time_ratio=0.25, value=0.5)
    seen = {length: set() for length in LENGTHS}
    for seed in range(150):
        for found, mel in zip(through(augment, seed=seed), mels(), strict=True):
            steps, bins = (found == 0.5).all(1), (found == 0.5).all(0)
            oracle.assert_same(found, mel.masked_fill(steps[:, None] | bins, 0.5))
            for flags in (steps, bins):
                assert (flags.nonzero().flatten().diff() == 1).all()
            seen[len(mel)].add((int(steps.sum()), int(bins.sum()), bool(steps[-1:].any())))
    assert {steps for steps, _, _ in seen[50]} == set(range(10))
    assert {steps for steps, _, _ in seen[23]} == set(range(6))
    assert {bins for _, bins, _ in seen[1]} == set(range(4))
    assert any(reaches_the_end for _, _, reaches_the_end in seen[23])


def test_specaugment_differs_between_samples_uses_and_epochs():
    augment, uses = SpecAugment("x"), []
    data = GPUDataset([{"x": torch.ones(99, 80)}] * 2, {"x": Field(axis=0)})
    loader = DataLoader(data, 2, seed=0, transform=lambda batch: uses.extend([augment(batch), augment(batch)]) or batch)
    list(loader), list(loader)
    assert len({str(row.nonzero().tolist()) for batch in uses for row in batch.x}) == 8


def test_outside_a_loader_it_follows_torchs_seed_and_the_batchs_lengths():
    batch = GPUDataset([{"a": {"x": mel}} for mel in mels()]).batch(range(5))
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(SpecAugment("a.x")(batch))
    oracle.assert_same(*results)
    assert (results[0].a.x != batch.a.x).any()
    batch.a.x_lengths.zero_()
    oracle.assert_same(SpecAugment("a.x")(batch), batch)


def test_a_left_padded_field_that_stops_short_of_its_leader():
    samples = [{"mel": [0.0] * n, "audio": [1.0, 3.0] * (n - 1)} for n in (2, 3)]
    fields = {"mel": Field(pad_side="left"), "audio": Field(aligned_with="mel", rate=2, pad_value=9, lengths=True)}
    (batch,) = DataLoader(GPUDataset(samples, fields), 2, transform=Normalize("audio", eps=0))
    assert batch.audio.tolist() == [[9, 9, -1, 1, 9, 9], [-1, 1, -1, 1, 9, 9]]
    batch = GPUDataset(samples, fields).batch([0, 1])
    assert Normalize("audio", eps=0)(batch).audio.tolist() == [[9, 9, -1, 1, 9, 9], [-1, 1, -1, 1, 9, 9]]
    del batch["mel_lengths"]
    with pytest.raises(DataError, match="add 'audio_mask' to the outputs"):
        Normalize("audio")(batch)


def test_tuples_by_position_and_without_their_lengths():
    (batch,) = DataLoader(GPUDataset([([1.0, 3.0], 0), ([5.0], 1)]), 2, transform=Normalize(0, eps=1e-30))
    assert batch[0].tolist() == [[-1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Normalize(mean=0), "both mean and std"),
        (lambda: Normalize(mean=0, std=0), "positive"),
        (lambda: Normalize(mean=0, std=2, variance=False), "std must be left out"),
        (lambda: through(Normalize(mean=[0] * 5, std=1)), r"shape \[5\].*shape \[8\]"),
        (lambda: SpecAugment(time_masks=-1), "from 0 up"),
        (lambda: SpecAugment(time_ratio=2), "from 0 to 1"),
        (lambda: Normalize("speaker")(corpora.resident().batch([0])), "to be a sequence"),
        (lambda: Normalize("mel")(corpora.resident(outputs=["mel"]).batch([0])), "add 'mel_lengths'"),
        (lambda: Normalize("x")(GPUDataset([{"x": [1]}, {"x": []}]).batch([0])), "needs floats"),
        (lambda: SpecAugment("x")(GPUDataset([{"x": [1.0]}, {"x": []}]).batch([0])), "freq_masks=0"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()


def held_after(transform, data=None):
    batch = next(iter(DataLoader(data or corpora.resident(), 2, transform=transform)))
    return type(batch).__base__, [name for name, value in dict(batch.to("meta")).items() if getattr(value, "is_cpu", 0)]


def test_held_fields_stay_held_in_whatever_a_transform_returns():
    assert held_after(lambda b: {**b, "mel_lengths": b.mel_lengths // 2}) == (Batch, ["speaker", "mel_lengths"])
    assert held_after(lambda b: {"x": b.mel, "n": b.mel_lengths}) == (Batch, ["n"])
    assert held_after(lambda b: (b.mel * 2, b.mel_lengths)) == (TupleBatch, ["mel_lengths"])
    pairs = GPUDataset([([1], 0), ([1, 2], 1)], names=("x", "y"), outputs=("x", "x_lengths"), device="cpu")
    assert held_after(lambda b: (b.x * 2, b.x_lengths + 1), pairs) == (TupleBatch, ["x_lengths"])
    assert held_after(lambda b: (b.x_lengths, b.x * 2), pairs) == (TupleBatch, ["x_lengths"])


def test_held_fields_stay_held_inside_new_containers():
    loader = DataLoader(corpora.resident(), 2, transform=lambda b: ({"x": b.mel, "n": b.mel_lengths}, b.speaker))
    inputs, speaker = next(iter(loader)).to("meta")
    assert (inputs["x"].is_meta, inputs["n"].is_cpu, speaker.is_cpu) == (True, True, True)


def test_a_transform_must_return_the_batch():
    with pytest.raises(TypeError, match="returned None"):
        list(DataLoader(corpora.resident(), transform=lambda batch: None))


def doubled(batch):
    return {**batch, "x": batch["x"] * 2}


@pytest.mark.parametrize("crop", [None, {"x": 20}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_list_gives_what_a_lambda_gives(streaming, dtype, crop):
    samples, fields = [{"x": mel.to(dtype), "y": mel} for mel in mels()], {"x": Field(axis=0), "y": Field(axis=0)}
    steps = [Normalize("x"), SpecAugment("x"), SpecAugment("y"), doubled, SpecAugment("x"), Normalize("y")]
    options = {"dataset": samples, "fields": fields} if streaming else {"dataset": GPUDataset(samples, fields)}

    def composed(batch):
        for step in steps:
            batch = step(batch)
        return batch

    found, expected = (
        list(DataLoader(**options, batch_size=3, seed=1, crop=crop, transform=t)) for t in (steps, composed)
    )
    oracle.assert_same(found, expected)
    assert found[0].to("meta").x_lengths.is_cpu


def test_a_list_never_overwrites_what_the_users_code_has_seen():
    class Noting(Normalize):
        def __call__(self, batch):
            seen.append((batch.x, batch.x.clone()))
            return super().__call__(batch)

    def note(batch):
        seen.append((batch.x, batch.x.clone()))
        return batch

    seen, data = [], GPUDataset([{"x": mel} for mel in mels()])
    list(DataLoader(data, 5, transform=[Noting("x"), note, Normalize("x", mean=1, std=2), SpecAugment("x")]))
    list(DataLoader(data, 5, collate_fn=lambda samples: note(data.collate(samples)), transform=(Normalize("x"),)))
    assert len(seen) == 3
    oracle.assert_same(*zip(*seen, strict=True))


def test_gradients_pass_through_both():
    batch = GPUDataset([{"x": mel} for mel in mels()]).batch(range(5))
    mean = torch.zeros(8, requires_grad=True)
    result = SpecAugment("x", freq_masks=0, time_masks=0)(Normalize("x", mean=mean, std=2.0)(batch))
    result.x.sum().backward()
    assert mean.grad.tolist() == [-sum(LENGTHS) / 2] * 8
    batch.x.requires_grad_()
    assert Normalize("x")(batch).x.grad_fn is not None


def test_an_empty_list_changes_nothing_and_a_used_transform_pickles():
    oracle.assert_same(through([]), mels())
    normalize = Normalize(mean=1, std=2)
    oracle.assert_same(through(normalize), through(pickle.loads(pickle.dumps(normalize))))


def test_eps_may_be_a_tensor_and_given_statistics_may_be_updated_in_place():
    oracle.assert_same(through(Normalize(eps=torch.tensor(0.5))), through(Normalize(eps=0.5)))
    mean = torch.zeros(8, dtype=torch.float64)
    normalize = Normalize(mean=mean, std=1)
    through(normalize)
    mean += 2
    oracle.assert_same(through(normalize), [mel - 2 for mel in mels()])


def test_a_mask_value_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(RuntimeError, match="overflow"):
        list(DataLoader(GPUDataset([mel.half() for mel in mels()]), 5, transform=SpecAugment(value=-1e9)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_normalize_under_vmap_forward_mode_and_tracing():
    batch = GPUDataset([{"x": mel} for mel in mels()], device="cpu").batch(range(5))

    def halved(x):
        return Normalize("x", mean=0, std=2)(type(batch)(batch, x=x)).x

    expected = batch.x / 2
    oracle.assert_same(torch.vmap(halved)(batch.x[None])[0], expected)
    oracle.assert_same(torch.jit.trace(halved, torch.zeros_like(batch.x))(batch.x), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = halved(torch.autograd.forward_ad.make_dual(batch.x, batch.x.clone()))
        oracle.assert_same(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected)


@pytest.mark.parametrize("name", ["x", "made"])
@pytest.mark.parametrize("axis", [1, -1])
def test_a_field_that_the_users_transform_made(name, axis):
    def halved(batch):
        return {name: batch.x[:, ::2].mT, f"{name}_lengths": (batch.x_lengths + 1) // 2}

    def batch_of(samples, *steps):
        return next(iter(DataLoader(GPUDataset([{"x": each} for each in samples]), 5, seed=0, transform=steps)))

    found = batch_of(mels(), halved, Normalize(name, axis=axis), SpecAugment(name, freq_width=3, axis=axis))
    expected = batch_of([mel[::2].T for mel in mels()], Normalize("x"), SpecAugment("x", freq_width=3))
    oracle.assert_same(found[name], expected.x)
    with pytest.raises(DataError, match="pass axis="):
        Normalize("made")({"made": expected.x, "made_lengths": expected.x_lengths})
    with pytest.raises(DataError, match="has 2 axes"):
        Normalize("x", axis=2)(expected)
    with pytest.raises(DataError, match="time-major or packed"):
        through(Normalize(axis=0), layout={"batch_first": False})


def test_rng_follows_from_the_seed_the_epoch_and_the_position():
    def draws(seed, epoch):
        loader = DataLoader(GPUDataset([0, 1]), seed=seed, transform=lambda batch: rng().random() + 1j * rng().random())
        loader.set_epoch(epoch)
        return [part for each in loader for part in (each.real, each.imag)]

    assert draws(0, 0) == draws(0, 0)
    assert len({*draws(0, 0), *draws(0, 1), *draws(1, 0)}) == 12
