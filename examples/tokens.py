"""Tokenized text with a mask, where `outputs` gives `model(**batch)` exactly its arguments."""

import torch
from torch import nn

from gpuloader import DataLoader, Field, GPUDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 16), nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask, labels):
        mask = attention_mask[..., None]
        pooled = (self.embedding(input_ids) * mask).sum(1) / mask.sum(1)
        return nn.functional.cross_entropy(self.head(pooled), labels)


torch.manual_seed(0)
texts = [(f"{'so ' * (number % 9)}{('bad', 'great')[number % 2]}", number % 2) for number in range(400)]
data = GPUDataset(
    [{"input_ids": list(text.encode()), "labels": label, "text": text} for text, label in texts],
    {"input_ids": Field(mask="attention_mask", pad_to_multiple=8, storage_dtype=torch.uint8)},
    outputs=("input_ids", "attention_mask", "labels"),
)
loader = DataLoader(data, shuffle=True, max_tokens=512)

model = Classifier().to(data[0]["labels"].device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(5):
    for batch in loader:
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
