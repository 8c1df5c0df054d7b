"""Train a small Hugging Face causal model on rows of whole samples, with next to no padding.

The model tells the samples of a row apart by their positions, which start again from 0.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gpuloader import DataLoader, Field, GPUDataset


def inputs_of(batch):
    """A sample's first token is no label, since another sample comes before it. Nor is the padding."""
    unlabelled = (batch.tokens_positions == 0) | (batch.tokens_segments == 0)
    labels = batch.tokens.masked_fill(unlabelled, -100)
    # With a cache or an attention_mask, transformers would let each sample attend to those before it.
    return {"input_ids": batch.tokens, "position_ids": batch.tokens_positions, "labels": labels, "use_cache": False}


def new_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))


def main():
    torch.manual_seed(0)
    texts = [f"{'la ' * (number % 11)}land." for number in range(400)]
    data = GPUDataset([{"tokens": list(text.encode())} for text in texts], {"tokens": Field(storage_dtype=torch.uint8)})
    loader = DataLoader(data, batch_size=4, shuffle=True, row_length=128, drop_last=True)

    model = new_model().to(data[0]["tokens"].device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in loader:
            loss = model(**inputs_of(batch)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
