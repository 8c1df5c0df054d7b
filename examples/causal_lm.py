"""Train a small Hugging Face causal model on rows of whole samples, with next to no padding.

`CausalLM` gives the model what it needs to keep the samples of a row apart, and first tries that the model does.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import CausalLM


def new_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))


def main():
    torch.manual_seed(0)
    texts = [f"{'la ' * (number % 11)}land." for number in range(400)]
    data = GPUDataset([{"tokens": list(text.encode())} for text in texts], {"tokens": Field(storage_dtype=torch.uint8)})
    model = new_model().to(data[0]["tokens"].device)
    loader = DataLoader(data, batch_size=4, shuffle=True, row_length=128, transform=CausalLM("tokens", model=model))

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
