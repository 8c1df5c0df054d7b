"""A spoken-digit recogniser, trained with batching by length and SpecAugment.

    python examples/digits.py FOLDER

FOLDER holds 16-bit mono recordings named `{digit}_{speaker}_{take}.wav`, as in the Free Spoken Digit Dataset
(github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0). Takes 0 to 4 are the test set.
"""

import argparse
import time
import wave
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from gpuloader import Batch, DataLoader, Field, GPUDataset
from gpuloader.transforms import SpecAugment

BINS, BATCH_SIZE = 40, 32


def log_mel(path):
    """`[T, BINS]` at 10 ms, with each bin's mean removed."""
    with wave.open(str(path)) as file:
        if (file.getsampwidth(), file.getnchannels()) != (2, 1):
            raise SystemExit(f"{path} is not 16-bit mono; convert it")
        rate = file.getframerate()
        audio = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768
    size = rate * 32 // 1000
    power = torch.stft(audio, size, rate // 100, window=torch.hann_window(size), return_complex=True).abs() ** 2
    pitch = torch.log1p(torch.linspace(0, rate / 2, len(power)) / 700)
    distance = pitch[:, None] * (BINS + 1) / pitch[-1] - torch.arange(1, BINS + 1)
    mel = (power.T @ (1 - distance.abs()).clamp(min=0) + 1e-6).log()
    return mel - mel.mean(0)


class Recogniser(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(size, width, 5, padding=2) for size in (BINS, width, width))
        self.head = nn.Linear(width, 10)

    def forward(self, mel, mask):
        hidden = mel.transpose(1, 2)
        for layer in self.layers:
            hidden = layer(hidden).relu() * mask[:, None]
        return self.head(hidden.amax(2))


def train_epoch(model, optimizer, batches):
    """Returns the seconds that it took."""
    began = time.perf_counter()
    for batch in batches:
        loss = nn.functional.cross_entropy(model(batch.mel, batch.mel_mask), batch.digit)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loss.item()  # Waits for the GPU.
    return time.perf_counter() - began


def torchs_batches(samples, device):
    """The usual way, for comparison: random batches, padded by hand, and here with no augmentation."""

    def collate(chosen):
        mel = pad_sequence([sample["mel"] for sample in chosen], batch_first=True)
        mask = torch.arange(mel.shape[1]) < torch.tensor([len(sample["mel"]) for sample in chosen])[:, None]
        return Batch(mel=mel, mel_mask=mask, digit=torch.tensor([sample["digit"] for sample in chosen]))

    return (batch.to(device) for batch in torch.utils.data.DataLoader(samples, BATCH_SIZE, True, collate_fn=collate))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    torch.manual_seed(0)

    training, testing = [], []
    for path in sorted(arguments.folder.glob("[0-9]_*_*.wav")):
        digit, *_, take = path.stem.split("_")
        (testing if int(take) < 5 else training).append({"mel": log_mel(path), "digit": int(digit), "path": path})
    if not (training and testing):
        parser.error(f"{arguments.folder} needs recordings such as 7_name_0.wav, with takes below and from 5")

    train = GPUDataset(training, {"mel": Field(axis=0, mask=True)})
    test = GPUDataset(testing, train.fields)
    augment = SpecAugment("mel", freq_width=6, time_ratio=0.1)
    loader = DataLoader(train, BATCH_SIZE, shuffle=True, bucket_by="mel", transform=augment)

    device = train[0]["mel"].device
    model = Recogniser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)
    ours = []
    for _ in range(arguments.epochs):
        ours.append(train_epoch(model, optimizer, loader))
        schedule.step()

    with torch.no_grad():
        right = sum((model(b.mel, b.mel_mask).argmax(1) == b.digit).sum() for b in DataLoader(test, max_tokens=4000))
    print(f"accuracy on {len(test)} test recordings: {right.item() / len(test):.1%}")
    theirs = [train_epoch(model, optimizer, torchs_batches(training, device)) for _ in range(min(7, len(ours)))]
    print(f"best epoch: {min(ours[-7:]):.2f} s with gpuloader, batching by length and SpecAugment")
    print(f"best epoch: {min(theirs):.2f} s with torch's DataLoader, random batches and no augmentation")


if __name__ == "__main__":
    main()
