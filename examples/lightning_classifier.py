"""Train a recurrent classifier with Lightning, on every GPU there is, or else on the CPU.

It needs the `lightning` extra: pip install ".[lightning]"
"""

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from gpuloader import Field
from gpuloader.lightning import GPUDataModule


def clips(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        {"mel": torch.randn(20 + number % 41, 16, generator=generator) + number % 3, "speaker": number % 3}
        for number in range(count)
    ]


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, 3)

    def forward(self, batch):
        # Lightning has left the lengths on the CPU, where packing needs them.
        packed = pack_padded_sequence(batch.mel, batch.mel_lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.encoder(packed)[1][0])

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch), batch.speaker)

    def test_step(self, batch):
        accuracy = (self(batch).argmax(dim=1) == batch.speaker).float().mean()
        self.log("accuracy", accuracy, batch_size=batch.batch_size, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    data = GPUDataModule(clips(256, 0), test=clips(64, 1), fields={"mel": Field(pad_value=-11.5)}, max_tokens=1200)
    model, trainer = Classifier(), L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    (result,) = trainer.test(model, data, verbose=False)
    trainer.print(f"accuracy: {result['accuracy']:.2f}")
