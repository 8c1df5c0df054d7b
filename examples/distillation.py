"""Cache a teacher's outputs with `map`, and refresh a student's pseudo-labels with `write`."""

import torch
from torch import nn

from gpuloader import DataLoader, Field, GPUDataset

torch.manual_seed(0)
samples = [{"mel": torch.randn(20 + number % 41, 16) + number % 3 - 1} for number in range(256)]
data = GPUDataset(samples, outputs=("mel", "mel_mask", "sample_index"))
device = data[0]["mel"].device
teacher, student = (nn.Linear(16, 3).to(device) for _ in range(2))


def labels_of(logits, mask):
    """The likeliest class of each utterance, over its real frames."""
    return (logits * mask[..., None]).sum(1).argmax(1)


def teach(batch):
    logits = 4 * teacher(batch.mel)
    return {"soft": logits.softmax(2), "label": labels_of(logits, batch.mel_mask)}


# The teacher runs once. Its frames are stored without their padding, and the mels are shared, not copied.
soft = Field(axis=0, aligned_with="mel", storage_dtype=torch.float16)
data = data.map(teach, {"soft": soft}, batch_size=64)

optimizer = torch.optim.Adam(student.parameters(), lr=0.03)
for epoch in range(6):
    for batch in DataLoader(data, 32, shuffle=True):
        logits, mask = student(batch.mel), batch.mel_mask
        divergence = nn.functional.kl_div(logits.log_softmax(2), batch.soft, reduction="none").sum(2)
        pooled = (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        loss = (divergence * mask).sum() / mask.sum() + 0.1 * nn.functional.cross_entropy(pooled, batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if epoch >= 3:  # From now on the student labels the data for its next epoch. The host does not wait.
            data.write(batch.sample_index, {"label": labels_of(logits.detach(), mask)})
    print(f"epoch {epoch}: loss {loss.item():.3f}")
