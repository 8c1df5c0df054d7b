"""`CausalLM`, and its trial of whether a model keeps the samples of a row apart."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import PLAIN, Batch, Geometry
from gpuloader._errors import DataError
from gpuloader._gather.shaping import Rows
from gpuloader._ops.contents import Contents
from gpuloader._ops.op import BatchOp
from gpuloader._ops.padding import batch_first, padding_value, with_steps_of
from gpuloader._ops.seq import Seq
from gpuloader._schema.labels import IGNORED

_LOSS_MASKS = ("completion_mask", "assistant_masks")
"""The names that TRL and chat templates give to a mask of the tokens that are to be learnt."""


class CausalLM(BatchOp):
    """Replaces a batch of tokens by the arguments of a Hugging Face causal model, for `model(**batch)`.

    The model's loss is then that of the samples one by one. Labels are -100 on padding and on each sample's first
    token. Padded samples come padded on the right, with an `attention_mask`. Packed samples and rows come with
    `position_ids` and the bounds that flash attention reads. The new batch holds no other field.

    Tokens are not learnt where a field named `attention_mask`, `completion_mask` or `assistant_masks` is 0.

    Args:
        field: The name or position of the tokens.
        labels: The field with a label for each token, unshifted, and -100 where the loss is to ignore the token.
            Defaults to the batch's field `labels` if there is one, and else to the tokens.
        model: The model, on its device. It is run on a few tokens here, and is not kept. If it lets the samples of a
            row see each other, as Mamba and BLOOM do, packed batches and rows are refused. Always pass it for
            those: without it nothing is tried, and such a model trains on a wrong loss with no error.
    """

    def __init__(self, field: str | int = "input_ids", labels: str | int | None = None, *, model: Any = None) -> None:
        self.field, self._labels = field, labels
        self._require(model is None or isinstance(model, torch.nn.Module), "model", "a torch module", type(model))
        if isinstance(labels, str) and labels.endswith(("mask", "masks")) and "label" not in labels:
            raise DataError(
                f"CausalLM: labels must name a field of tokens, and {labels!r} looks like a mask. Leave labels out: "
                "a mask that is named 'completion_mask' or 'assistant_masks' chooses the tokens to learn."
            )
        self._objection = None if model is None else _objection_to_rows(model)

    def _inputs(self, contents: Contents, read: Callable[[str, Geometry], Seq]) -> dict[str, Seq]:
        names = {"input_ids": contents.name_of(self.field)}
        if self._labels is not None or "labels" in contents.values:
            names["labels"] = contents.name_of("labels" if self._labels is None else self._labels)
        for mask in ("attention_mask", *_LOSS_MASKS):  # A tokenizer's own may mark padding that was stored.
            if mask in contents.values and contents.geometries.get(mask, PLAIN).kind == "array":
                names[mask] = mask
        seqs: dict[str, Seq] = {}
        for role, name in names.items():
            values, geometry = contents.values[name], contents.geometries.get(name, PLAIN)
            if not isinstance(values, torch.Tensor) or values.is_floating_point():
                raise DataError(f"it needs integers, but field {name!r} is {getattr(values, 'dtype', 'a list')}")
            if geometry.time_axis is None and seqs and values.shape == seqs["input_ids"].values.shape:
                seqs[role] = seqs["input_ids"]._replace(values=values)  # The user's transform made it.
                continue
            if geometry.time_axis is None and contents.descriptions(name):
                geometry = Geometry(0, 1)
            if geometry.time_axis is None or values.ndim != 2 - geometry.is_packed:
                raise DataError(
                    f"it needs {name!r} to be a sequence with one number for each step. If all samples are equally "
                    f"long, pass fields={{{name!r}: Field(axis=0)}}. If your own code pads the field, put "
                    f"'{name}_lengths' beside it."
                )
            seqs[role] = read(name, geometry)
            if not np.array_equal(seqs[role].lengths, seqs["input_ids"].lengths):
                raise DataError(
                    f"field {name!r} must be as long as {names['input_ids']!r} in every sample. Give a prompt's labels "
                    f"as -100. If you crop, pass fields={{{name!r}: Field(aligned_with={names['input_ids']!r})}}."
                )
        if self._objection is not None and seqs["input_ids"].geometry.batch_axis is None:
            raise DataError(
                f"{self._objection} Any model takes padded batches: leave out row_length and layout='packed', and pass "
                "max_tokens to keep the padding small."
            )
        return seqs

    def _batch(self, seqs: dict[str, Seq], rows: Rows | None) -> Batch:
        return _arguments(seqs, rows)


def _arguments(seqs: dict[str, Seq], rows: Rows | None) -> Batch:
    tokens = seqs["input_ids"]
    ids, lengths = batch_first(tokens.tensor, tokens.geometry).long().contiguous(), tokens.host_lengths
    is_padded, (count, width), device = tokens.geometry.batch_axis is not None, ids.shape, ids.device
    # Samples go to the left edge, from which many models count their positions, whatever the mask says.
    places = Seq(ids, lengths, Geometry(0, 1))
    if not is_padded:
        places = Seq(ids, lengths, Geometry(None, 1, in_rows=True), starts=tokens.flat_starts())

    def placed(seq: Seq, padding: Any) -> torch.Tensor:
        source = seq._replace(values=_runtime.move(seq.tensor, device).long())
        return with_steps_of(places._replace(values=torch.empty_like(ids).fill_(padding)), source)

    real = placed(seqs.get("attention_mask") or tokens._replace(values=torch.ones_like(tokens.tensor)), 0) != 0
    # A first token has nothing of its own sample before it, from which to be predicted.
    is_predicted = real & torch.nn.functional.pad(real, (1, 0))[:, :-1]
    if is_padded:
        batch = Batch(input_ids=placed(tokens, padding_value(tokens)) if tokens.geometry.left else ids)
        batch["attention_mask"] = real.long()
    else:
        starts = places.flat_starts()
        bounds = np.unique(np.concatenate([starts, starts + lengths, np.arange(count + 1) * width]))
        longest = width if tokens.geometry.in_rows else int(lengths.max(initial=0))
        if rows is not None:  # One shape in every batch, for one compilation.
            bounds = np.pad(bounds, (0, max(0, rows.most_sequences + 1 - len(bounds))), "edge")
        sent = _runtime.send(bounds, device)
        before = sent[:-1].repeat_interleave(sent.diff(), output_size=ids.numel())
        batch = Batch(input_ids=ids, position_ids=(torch.arange(ids.numel(), device=device) - before).view(ids.shape))
        is_predicted &= batch["position_ids"] != 0
        # Flash attention finds the samples from their positions only in a batch of one row.
        batch.update(cu_seq_lens_q=sent.int(), cu_seq_lens_k=sent.int(), max_length_q=longest, max_length_k=longest)
    for mask in (seqs[name] for name in _LOSS_MASKS if name in seqs):
        is_predicted &= placed(mask, 0) != 0
    batch["labels"] = torch.where(is_predicted, placed(seqs.get("labels", tokens), 0), IGNORED)
    batch["use_cache"] = False  # With a cache, transformers ignores the positions' restarts.
    return batch


def _objection_to_rows(model: Any) -> str | None:
    """Return why a model cannot take several samples in a row, or None if it can."""
    name, modes = type(model).__name__, [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            vocabulary = model.config.get_text_config().vocab_size
            samples = torch.linspace(0.1, 0.5, 24, device=model.device).mul(vocabulary).long().view(3, 8)
            alone = model(input_ids=samples[1:2], use_cache=False).logits[0].float()
            # The middle sample's neighbours only swap, so that the kernels, and a mixture's experts, get the same work.
            first, again, swapped = (_middle_logits(model, each) for each in (samples, samples, samples.flip(0)))
    except Exception as error:
        return f"{name} failed on a row of samples, with {error!r}. Is it on its device, and not yet wrapped?"
    finally:
        for module, mode in modes:
            module.training = mode
    if not (first - swapped).norm() <= 4 * (first - again).norm() + 1e-4 * alone.norm():
        return f"{name} lets each sample of a row see those before it, whatever their position_ids."
    if not (first - alone).norm() <= 0.25 * alone.norm():  # Far beyond the rounding of bfloat16.
        return f"{name} gives a sample in a row other logits than alone, as a model does whose positions skip 0."
    return None


def _middle_logits(model: Any, samples: torch.Tensor) -> torch.Tensor:
    """Return the logits of the second of three samples, `[3, 8]`, in the first of two rows."""
    rows = torch.stack([samples, samples.flip(0)]).flatten(1)
    batch = _arguments({"input_ids": Seq(rows, np.full(6, 8), Geometry(None, 1, in_rows=True))}, None)
    del batch["labels"]
    return torch.as_tensor(model(**batch).logits[0, 8:16]).float()
