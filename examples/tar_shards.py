"""Train from tar shards that are never unpacked, stop, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node=2 examples/tar_shards.py RUN --steps 5
    torchrun --standalone --nproc-per-node=3 examples/tar_shards.py RUN

RUN is a folder for the index and the checkpoint. Without `--shards`, a few shards of beeps are made there. Each sample
needs a recording, and a JSON member with an integer `label`.
"""

import argparse
import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler

from gpuloader import DataLoader
from gpuloader.sources import read
from gpuloader.transforms import LogMel, Normalize, SpeedPerturb

RATE, BINS = 16000, 40


class Classifier(nn.Linear):
    def forward(self, batch):
        mask = batch.mel_mask.unsqueeze(2)
        return super().forward((batch.mel * mask).sum(dim=1) / mask.sum(dim=1))


def write_beeps(folder):
    rng = np.random.default_rng(0)
    for shard in range(4):
        with tarfile.open(folder / f"beeps-{shard}.tar", "w") as tar:
            for number in range(30 * shard, 30 * shard + 30):
                beep = 0.3 * np.sin(np.arange(rng.integers(2000, 8000)) * (0.2, 0.6, 1.8)[number % 3])
                soundfile.write(flac := io.BytesIO(), beep + rng.normal(0, 0.01, len(beep)), RATE, format="FLAC")
                for extension, data in ("flac", flac.getvalue()), ("json", json.dumps({"label": number % 3}).encode()):
                    member = tarfile.TarInfo(f"{number}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def train(arguments, device):
    checkpoint, is_first = arguments.run / "checkpoint.pt", distributed.get_rank() == 0
    arguments.run.mkdir(parents=True, exist_ok=True)
    if is_first and not arguments.shards and not checkpoint.exists():
        write_beeps(arguments.run)
    distributed.barrier()

    shards = arguments.shards or arguments.run / "beeps-{0..3}.tar"
    clips = read(shards, sample_rate=RATE, index=arguments.run / "clips.index", skip_bad=True)
    features = LogMel("lhotse", sample_rate=RATE, n_mels=BINS, mask=True)
    loader = DataLoader(
        clips,
        sampler=DistributedSampler(clips),
        max_tokens=arguments.seconds * RATE,
        transform=[SpeedPerturb(), features, Normalize("mel", mean=-5, std=4)],
        num_workers=arguments.workers,
        device=device,
    )
    model = nn.parallel.DistributedDataParallel(Classifier(BINS, arguments.classes).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)

    def save():
        """Write the checkpoint whole or not at all. The first rank's loader state serves every rank."""
        if is_first:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
            os.replace(checkpoint.with_suffix(".new"), checkpoint)

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], arguments.epochs):
        loader.set_epoch(epoch)
        seen, loss = torch.zeros((), dtype=torch.int64, device=device), torch.tensor(torch.nan)
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch), batch.label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += batch.batch_size
            if (steps := steps + 1) == arguments.steps:
                break
        save()
        distributed.all_reduce(seen)
        if is_first:
            print(f"epoch {epoch}: {seen.item()} of {len(clips)} clips in this run, loss {loss.item():.3f}")
        if steps == arguments.steps:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--shards", help="a folder, a glob, or a pattern such as 'train-{000..127}.tar'")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="of audio in each rank's batch, padding included")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, help="stop after so many, as a job does when its time is up")
    arguments = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    train(arguments, device)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
