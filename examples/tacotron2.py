"""A Tacotron2-style loader before and after the swap. The two give equal batches."""

import torch

import gpuloader
from gpuloader import Field

FRAMES_PER_STEP = 3


def utterance(tokens, frames):
    gate = torch.zeros(frames)
    gate[-1] = 1
    return torch.randint(1, 148, (tokens,)), torch.randn(80, frames), gate


def before(dataset):
    def collate(samples):
        samples = sorted(samples, key=lambda sample: -len(sample[0]))
        text_lengths = torch.tensor([len(text) for text, _, _ in samples])
        mel_lengths = torch.tensor([mel.shape[1] for _, mel, _ in samples])
        frames = int(mel_lengths.max())
        frames += -frames % FRAMES_PER_STEP
        texts = torch.zeros(len(samples), int(text_lengths[0]), dtype=torch.int64)
        mels, gates = torch.zeros(len(samples), 80, frames), torch.ones(len(samples), frames)
        for row, (text, mel, gate) in enumerate(samples):
            texts[row, : len(text)] = text
            mels[row, :, : mel.shape[1]] = mel
            gates[row, : len(gate)] = gate
        return texts, text_lengths, mels, gates, mel_lengths

    return torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate)


def after(dataset):
    data = gpuloader.GPUDataset(
        dataset,
        {"mel": Field(pad_to_multiple=FRAMES_PER_STEP), "gate": Field(pad_value=1, aligned_with="mel")},
        names=("text", "mel", "gate"),
        outputs=("text", "text_lengths", "mel", "gate", "mel_lengths"),
    )
    return gpuloader.DataLoader(data, batch_size=8, shuffle=True, sort_within_batch="text")


def epoch(loader):
    torch.manual_seed(0)
    return list(loader)


dataset = [utterance(12 + number * 7 % 90, 96 + number * 37 % 400) for number in range(30)]
for old, new in zip(epoch(before(dataset)), epoch(after(dataset)), strict=True):
    assert all(map(torch.equal, old, new.cpu()))
print("The batches are equal. The last is", new)
