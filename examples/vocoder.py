"""Training a tiny vocoder on aligned crops: 32 mel frames with the 8,192 audio samples that they describe."""

import torch
from torch import nn

from gpuloader import DataLoader, Field, GPUDataset

HOP, WINDOW = 256, 32


def clip(frames):
    mel = torch.randn(80, frames)
    return {"mel": mel, "audio": mel[:4].mean(0).repeat_interleave(HOP)}


torch.manual_seed(0)
fields = {"audio": Field(aligned_with="mel", rate=HOP, storage_dtype=torch.float16, mask=True)}
data = GPUDataset([clip(20 + 9 * number) for number in range(32)], fields)
loader = DataLoader(data, batch_size=8, shuffle=True, seed=0, crop={"mel": WINDOW})

model = nn.ConvTranspose1d(80, 1, HOP, stride=HOP).to(data[0]["mel"].device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(10):
    for batch in loader:
        # A clip shorter than the window is padded, and the mask keeps that out of the loss.
        errors = (model(batch.mel)[:, 0] - batch.audio).abs() * batch.audio_mask
        loss = errors.sum() / batch.audio_mask.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
