"""A spoken-digit recogniser, from a folder of recordings to its accuracy.

    python examples/digits.py FOLDER

FOLDER holds recordings named `{digit}_{speaker}_{take}.wav`, as in the Free Spoken Digit Dataset
(github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0). Takes 0 to 4 are the test set.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Subset

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.sources import read
from gpuloader.transforms import LogMel, Normalize, SpecAugment, SpeedPerturb

BINS, RATE = 40, 8000


class Recogniser(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(size, width, 5, padding=2) for size in (BINS, width, width))
        self.head = nn.Linear(width, 10)

    def forward(self, batch):
        hidden = batch.mel.transpose(1, 2)
        real = (torch.arange(hidden.shape[2]) < batch.mel_lengths[:, None, None]).to(hidden.device)
        for layer in self.layers:
            hidden = layer(hidden).relu() * real
        return self.head(hidden.amax(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    data = GPUDataset(read(arguments.folder, sample_rate=RATE), {"audio": Field(storage_dtype=torch.int16)})
    data = data.map(lambda batch: {"digit": [int(Path(path).name[0]) for path in batch.path]})
    takes = torch.tensor([int(Path(path).stem.split("_")[-1]) for path in data.values_of("path")])
    train, test = (Subset(data, chosen.nonzero()[:, 0]) for chosen in (takes >= 5, takes < 5))
    if not (len(train) and len(test)):
        parser.error(f"{arguments.folder} needs recordings such as 7_name_0.wav, with takes below and from 5")

    features = [LogMel("lhotse", sample_rate=RATE, n_mels=BINS), Normalize("mel", mean=-7, std=4)]
    augmented = [SpeedPerturb(), *features, SpecAugment("mel", freq_width=6, time_ratio=0.1)]
    loader = DataLoader(train, 32, shuffle=True, bucket_by="audio", transform=augmented)

    model = Recogniser().to(data[0]["audio"].device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)
    for _ in range(arguments.epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch.digit).backward()
            optimizer.step()
        schedule.step()

    with torch.no_grad():
        batches = DataLoader(test, max_tokens=40 * RATE, transform=features)
        right = sum((model(batch).argmax(1) == batch.digit).sum() for batch in batches)
    print(f"accuracy on {len(test)} test recordings: {right.item() / len(test):.1%}")


if __name__ == "__main__":
    main()
