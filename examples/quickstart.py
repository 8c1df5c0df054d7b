"""Train a small recurrent classifier on variable-length features that stay on the GPU, if there is one."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from gpuloader import DataLoader, GPUDataset

torch.manual_seed(0)
samples = [
    {"mel": torch.randn(20 + number % 41, 16) + number % 3, "speaker": number % 3, "path": f"clip-{number}.npy"}
    for number in range(256)
]

data = GPUDataset(samples)
loader = DataLoader(data, batch_size=32, shuffle=True)
print(data.batch([0, 1]))

device = data[0]["mel"].device
encoder, head = nn.GRU(16, 32, batch_first=True).to(device), nn.Linear(32, 3).to(device)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)

for epoch in range(3):
    for batch in loader:
        # The lengths are on the CPU, where packing needs them.
        packed = pack_padded_sequence(batch.mel, batch.mel_lengths, batch_first=True, enforce_sorted=False)
        loss = nn.functional.cross_entropy(head(encoder(packed)[1][0]), batch.speaker)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
