"""`CausalLM`: a Hugging Face model's loss on its batches is that of the samples one by one."""

import functools
import pickle

import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import CausalLM, Crop

LENGTHS = (9, 3, 14, 1, 6, 0, 11, 2, 7)
LAYOUTS = {
    "right": ({"pad_value": 5, "pad_to_multiple": 4}, {"batch_size": 5}),
    "left": ({"pad_side": "left", "mask": True, "dtype": torch.int32}, {"batch_size": 5}),
    "time-major": ({"batch_first": False}, {"batch_size": 5, "sort_within_batch": "input_ids"}),
    "packed": ({"layout": "packed"}, {"max_tokens": 30, "bucket_by": "input_ids"}),
    "rows": ({}, {"batch_size": 2, "row_length": 16}),
}
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
ROTARY = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
HONOUR_POSITIONS = {
    "llama": ROTARY,
    "gpt2": {},
    "mistral": ROTARY | {"sliding_window": 4},
    "qwen3_moe": ROTARY | {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2},
}
IGNORE_POSITIONS = {"mamba": {}, "bloom": {}, "roberta": {"intermediate_size": 16, "is_decoder": True}}


def samples(*, prompts=False, lengths=LENGTHS):
    generator, made = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = torch.randint(2, 50, (length,), generator=generator)
        labels = ids.masked_fill(torch.arange(length) < length // 3, -100)
        made.append({"input_ids": ids, "text": "words"} | ({"labels": labels} if prompts else {}))
    return made


def loader(layout, given, transform, **more):
    field, options = LAYOUTS[layout]
    data = GPUDataset(given, {"input_ids": Field(**field)}, device="cpu")
    return DataLoader(data, transform=transform, **options, **more)


def new_model(kind, attention=None):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    options = SIZES | (HONOUR_POSITIONS | IGNORE_POSITIONS)[kind] | {"initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@torch.no_grad()
def one_by_one(model, given):
    """Return the summed loss of the samples, each run alone, and the number of labels."""
    pairs = [(each["input_ids"], each.get("labels", each["input_ids"])[1:]) for each in given if len(each["input_ids"])]
    losses = [cross_entropy(model(ids[None]).logits[0, :-1], labels, reduction="sum") for ids, labels in pairs]
    return pytest.approx(float(sum(losses)), rel=1e-5), sum(int((labels != -100).sum()) for _, labels in pairs)


@torch.no_grad()
def batched(model, batches):
    counted = [(batch, int((batch["labels"] != -100).sum())) for batch in batches]
    return sum(float(model(**batch).loss) * count for batch, count in counted if count), sum(n for _, n in counted)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", HONOUR_POSITIONS)
def test_the_loss_is_that_of_the_samples_one_by_one(kind, attention):
    step = CausalLM(model=(model := new_model(kind, attention)))
    for given in (samples(), samples(prompts=True)):
        expected = one_by_one(model, given)
        for layout in LAYOUTS:
            assert batched(model, loader(layout, given, step)) == expected, layout


@pytest.mark.parametrize("kind", IGNORE_POSITIONS)
def test_a_model_that_rows_would_spoil_is_refused_them_and_is_right_on_padded_batches(kind):
    step, given = CausalLM(model=(model := new_model(kind))), samples(prompts=True)
    expected = one_by_one(model, given)
    assert batched(model, loader("rows", given, CausalLM())) != expected
    for layout in ("right", "left"):
        assert batched(model, loader(layout, given, step)) == expected
    for layout in ("packed", "rows"):
        with pytest.raises(DataError, match=f"CausalLM: {type(model).__name__} .* padded batches"):
            loader(layout, given, step)


@pytest.mark.parametrize("prompts", [False, True])
def test_the_loss_of_split_samples_is_that_of_their_pieces(prompts):
    model, given = new_model("llama"), samples(prompts=prompts, lengths=(40, 3, 16, 17, 0, 9))
    pieces = [
        {name: value[start : start + 16] for name, value in each.items()}
        for each in given
        for start in range(0, len(each["input_ids"]), 16)
    ]
    batches = loader("rows", given, CausalLM(model=model), split_long=True, shuffle=True)
    assert batched(model, batches) == one_by_one(model, pieces)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_follow_a_crop(layout):
    model, given = new_model("llama"), samples(prompts=True)
    fields = {"input_ids": Field(**LAYOUTS[layout][0]), "labels": Field(aligned_with="input_ids")}
    steps = [Crop("input_ids", 8, where="end"), CausalLM()]
    batches = DataLoader(GPUDataset(given, fields, device="cpu"), transform=steps, **LAYOUTS[layout][1])
    ends = [{name: value[-8:] for name, value in each.items()} for each in given]
    assert batched(model, batches) == one_by_one(model, ends)


def test_flash_attention_keeps_apart_the_samples_of_several_rows(monkeypatch):
    """transformers' own choice of flash kernel runs, and torch stands in for the two kernels."""

    pytest.importorskip("transformers", "5.27", reason="older releases load their kernels in another form")

    def whole(*tensors, **_):
        heads_first = (each.transpose(1, 2) for each in tensors)
        return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def varlen(*tensors, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        assert cu_seqlens_q.dtype == torch.int32
        assert torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert cu_seqlens_q.diff().max() <= max_seqlen_q == max_seqlen_k
        pieces = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in tensors), strict=True)
        return torch.cat([whole(*piece) for piece in pieces], 1)[0]

    def options(**given):
        return {name: value for name, value in given.items() if name.startswith("max_seqlen")}

    model, given = new_model("llama"), samples()
    expected = one_by_one(model, given)
    kernels = (whole, varlen, None, None, None), (options, None)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_: kernels)
    model.config._attn_implementation = "flash_attention_2"
    for layout in ("packed", "rows"):
        batches = loader(layout, given, CausalLM(model=model))
        assert batched(model, batches) == expected
    positions_alone = ({key: each[key] for key in each if "_q" not in key and "_k" not in key} for each in batches)
    assert batched(model, positions_alone) != expected


def test_the_trial_leaves_the_model_and_the_random_state_as_they_were_and_keeps_no_model():
    model = new_model("gpt2").to(torch.bfloat16).train()
    model.lm_head.eval()
    modes, state = [each.training for each in model.modules()], torch.get_rng_state()
    step = CausalLM(model=model)
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert len(pickled := pickle.dumps(step)) < 300
    assert len(list(loader("rows", samples(), pickle.loads(pickled)))) == 2


def test_a_model_that_cannot_be_tried_is_refused_rows():
    with pytest.raises(DataError, match="Linear failed on a row of samples"):
        loader("rows", samples(), CausalLM(model=torch.nn.Linear(1, 1)))
    with pytest.raises(DataError, match="model must be a torch module"):
        CausalLM(model="gpt2")


def plain(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


def test_what_a_batch_holds():
    given = [{"input_ids": ids, "id": 0} for ids in ([1, 2, 3], [4, 5])]
    padded = {"input_ids": [[1, 2, 3], [4, 5, 9]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
    for side in ("left", "right"):
        batch = GPUDataset(given, {"input_ids": Field(pad_side=side, pad_value=9)}).batch([0, 1])
        assert plain(CausalLM()(batch)) == padded | {"labels": [[-100, 2, 3], [-100, 5, -100]], "use_cache": False}
    (batch,) = DataLoader(GPUDataset(given), row_length=7, transform=CausalLM())
    assert plain(batch) == {
        "input_ids": [[1, 2, 3, 4, 5, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), [0, 3, 5, 7]),  # noqa: RUF024
        **dict.fromkeys(("max_length_q", "max_length_k"), 7),
        "labels": [[-100, 2, 3, -100, 5, -100, -100]],
        "use_cache": False,
    }


def test_rows_have_one_shape():
    batches = loader("rows", samples(lengths=LENGTHS * 5), CausalLM(), shuffle=True, drop_last=True)
    assert len({tuple(getattr(value, "shape", value) for value in batch.values()) for batch in batches}) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_route_gives_the_same_batches(layout):
    def with_labels(batch):
        return {**batch, "labels": batch.input_ids.clone()}

    route = functools.partial(loader, layout, given := samples())
    expected = list(map(plain, route(CausalLM())))
    masked = [each | {"attention_mask": torch.ones_like(each["input_ids"])} for each in given]
    for batch, wanted in zip(map(CausalLM(), route(None)), expected, strict=True):  # Only a loader fills bounds out.
        assert plain(batch) == wanted | {key: sorted(set(wanted[key])) for key in wanted if key.startswith("cu_")}
    assert list(map(plain, route([with_labels, CausalLM()]))) == expected
    assert list(map(plain, route(CausalLM("ids"), outputs={"ids": "input_ids"}))) == expected
    assert list(map(plain, route(CausalLM(), outputs={"input_ids": "input_ids", "labels": "input_ids"}))) == expected
    assert list(map(plain, loader(layout, samples(prompts=True), CausalLM(labels="input_ids")))) == expected
    assert list(map(plain, loader(layout, masked, CausalLM()))) == expected


def test_streams_and_tuples():
    given, fields = samples(prompts=True), {"input_ids": Field(axis=0), "labels": Field(axis=0)}
    expected = list(map(plain, DataLoader(GPUDataset(given), 4, transform=CausalLM())))
    assert list(map(plain, DataLoader(given, 4, fields=fields, transform=CausalLM()))) == expected
    pairs = GPUDataset([(each["input_ids"], each["labels"]) for each in given])
    assert list(map(plain, DataLoader(pairs, 4, transform=CausalLM(0, 1)))) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "dtype"), [("completion_mask", torch.int64), ("assistant_masks", torch.bool)])
def test_a_mask_of_the_answers_does_what_their_labels_do(layout, name, dtype):
    labelled = samples(prompts=True)
    masked = [{"input_ids": each["input_ids"], name: (each["labels"] != -100).to(dtype)} for each in labelled]
    found, expected = ([b.labels.tolist() for b in loader(layout, each, CausalLM())] for each in (masked, labelled))
    assert found == expected != [batch.labels.tolist() for batch in loader(layout, samples(), CausalLM())]
    with pytest.raises(DataError, match="looks like a mask"):
        CausalLM(labels=name)


def test_the_advice_to_cut_long_samples_works():
    data = GPUDataset(given := samples(prompts=True, lengths=(14, 2)))
    with pytest.raises(DataError, match=r"Crop\('input_ids', 8, where='start'\) first"):
        DataLoader(data, row_length=8, transform=CausalLM())
    batch = next(iter(DataLoader(data, row_length=8, transform=[Crop("input_ids", 8, where="start"), CausalLM()])))
    assert batch.labels.tolist() == [given[0]["labels"][:8].tolist()]


def test_padding_that_a_tokenizer_stored_is_not_learnt():
    given = [{"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]}, {"input_ids": [5, 6, 0, 0]}]
    given[1]["attention_mask"] = [1, 1, 0, 0]
    (batch,) = DataLoader(GPUDataset(given, dict.fromkeys(given[0], Field(axis=0))), 2, transform=CausalLM())
    assert batch.labels.tolist() == [[-100, -100, -100, 8], [-100, 6, -100, -100]]
    assert batch.attention_mask.tolist() == [[0, 0, 1, 1], [1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ([{"tokens": [1]}, {"tokens": [1, 2]}], {}, "input_ids"),
        ([{"input_ids": [1.0]}, {"input_ids": [1.0, 2.0]}], {}, "needs integers"),
        ([{"input_ids": [1, 2]}] * 2, {}, r"Field\(axis=0\)"),
        ([{"input_ids": [[1, 2]] * n} for n in (1, 2)], {}, "one number for each step"),
        ([{"input_ids": [1] * n, "labels": 0} for n in (1, 2)], {}, "'labels' to be a sequence"),
        ([{"input_ids": [1] * n, "labels": [1] * (n - 1)} for n in (2, 3)], {}, "must be as long as"),
        (samples(prompts=True), {"crop": {"input_ids": 4}}, "aligned_with"),
    ],
)
def test_bad_fields_are_refused_when_the_loader_is_built(given, options, words):
    with pytest.raises(DataError, match=f"CausalLM: .*{words}"):
        DataLoader(GPUDataset(given), 2, transform=CausalLM(), **options)


def test_labels_that_are_short_in_one_sample_are_refused():
    data = GPUDataset([{"input_ids": [1] * 3, "labels": [1] * 3}, {"input_ids": [1] * 2, "labels": [1]}])
    with pytest.raises(DataError, match="must be as long as"):
        list(DataLoader(data, 2, transform=CausalLM()))
