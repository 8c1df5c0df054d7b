"""One CUDA graph for each of `num_shapes`, replayed on batches that arrive where the graph reads them.

With no GPU the same step runs eagerly.
"""

import torch
from torch import nn

from gpuloader import DataLoader, Field, GPUDataset

torch.manual_seed(0)
clips = [{"mel": torch.randn(20 + number % 90, 16) + number % 2, "label": float(number % 2)} for number in range(512)]
data = GPUDataset(clips, {"mel": Field(mask=True), "label": Field(dtype=torch.float32)})
loader = DataLoader(data, batch_size=16, shuffle=True, drop_last=True, num_shapes=3, reuse_buffers=True)

device = data[0]["mel"].device
model = nn.Linear(16, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
total = torch.zeros((), device=device)


def step(batch):
    # Only tensors on the GPU may vary between replays, so it takes the mask and not the lengths.
    mask = batch.mel_mask[..., None]
    pooled = (batch.mel * mask).sum(1) / mask.sum(1)
    loss = nn.functional.binary_cross_entropy_with_logits(model(pooled)[:, 0], batch.label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total.add_(loss.detach())


def captured(batch):
    """Train on this batch on a side stream, which is also the warm-up that a capture needs, and then capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(batch)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(batch)
    return graph


graphs = {}
for epoch in range(4):
    total.zero_()
    for batch in loader:
        if device.type != "cuda":
            step(batch)
        elif batch.mel.shape in graphs:
            graphs[batch.mel.shape].replay()  # Nothing is copied: this batch is in the tensors that were captured.
        else:
            graphs[batch.mel.shape] = captured(batch)
    print(f"epoch {epoch}: loss {total.item() / len(loader):.3f} with {len(graphs)} graphs")
