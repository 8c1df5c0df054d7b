"""Train on batches of similar length, a process for each GPU, or on the CPU if there is none.

torchrun --standalone --nproc-per-node=2 examples/torchrun_classifier.py
"""

import os

import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler

from gpuloader import DataLoader, Field, GPUDataset


class Classifier(nn.Linear):
    def forward(self, batch):
        mask = batch.mel_mask.unsqueeze(2)
        return super().forward((batch.mel * mask).sum(dim=1) / mask.sum(dim=1))


device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
samples = [{"mel": torch.randn(20 + number % 41, 16) + number % 3 - 1, "speaker": number % 3} for number in range(255)]
data = GPUDataset(samples, {"mel": Field(mask=True)}, device=device)
loader = DataLoader(data, sampler=DistributedSampler(data), max_tokens=600)

model = nn.parallel.DistributedDataParallel(Classifier(16, 3).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

for epoch in range(3):
    loader.set_epoch(epoch)
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch), batch.speaker)  # Passed whole, so held fields stay.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if distributed.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}")

del model  # With gloo, torch can deadlock if a DDP model outlives its process group.
distributed.barrier()
distributed.destroy_process_group()
