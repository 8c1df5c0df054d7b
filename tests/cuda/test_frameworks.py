"""The real frameworks on the GPU: what they move, and what stays on the CPU."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel, scatter
from torch.nn.utils.rnn import pack_padded_sequence

pl = pytest.importorskip("lightning.pytorch")

from lightning.fabric import Fabric  # noqa: E402

from gpuloader import DataLoader, Field, GPUDataset  # noqa: E402
from gpuloader.lightning import GPUDataModule  # noqa: E402
from tests.frameworks.support import FIELDS, QUIET, every_addition, loopback, resident, samples, trainer  # noqa: E402

pytestmark = QUIET
PLACES = {"x": "cuda:0", "y": "cuda:0", "id": "cpu", "x_lengths": "cpu"}


@pytest.fixture(autouse=True)
def _back_to_the_first_gpu():
    yield
    torch.cuda.set_device(0)


def on_gpu(index=0, **options):
    return trainer(accelerator="cuda", devices=[index], max_epochs=1, **options)


def places(batch):
    return {name: str(batch[name].device) for name in batch.keys()}  # noqa: SIM118


def dataset(kind):
    if kind == "Batch":
        return resident(9)
    rows = [tuple(sample.values()) for sample in samples(9)]
    return GPUDataset(rows, FIELDS, names=("x", "y", "id"), outputs=tuple(PLACES))


class Packing(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen, self.dtypes = nn.Linear(3, 1), [], set()

    def training_step(self, batch):
        self.seen.append(places(batch))
        packed = pack_padded_sequence(batch.x, batch.x_lengths, batch_first=True, enforce_sorted=False)
        assert len(packed.data) == batch.x_lengths.sum()
        assert not (packed.data.cpu() == -1).all(dim=1).any()
        scores = self.linear(packed.data)
        self.dtypes.add((batch.x.dtype, scores.dtype))
        return scores.square().mean()

    def validation_step(self, batch):
        self.training_step(batch)

    def predict_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, foreach=False)


@pytest.mark.parametrize("kind", ["Batch", "TupleBatch"])
@pytest.mark.parametrize(
    ("precision", "dtypes"),
    [
        ("32-true", (torch.float32, torch.float32)),
        ("bf16-true", (torch.bfloat16, torch.bfloat16)),
        ("bf16-mixed", (torch.float32, torch.bfloat16)),
    ],
)
def test_held_fields_reach_every_step_on_the_cpu_with_no_hook(kind, precision, dtypes):
    model, loader, runner = Packing(), DataLoader(dataset(kind), 4), on_gpu(precision=precision)
    before = model.linear.weight.detach().clone()
    runner.fit(model, loader, loader)
    runner.predict(model, loader)
    assert model.seen == [PLACES] * 9
    assert model.dtypes == {dtypes}
    assert not torch.allclose(model.linear.weight.float(), before, atol=0.01)


def test_a_plain_dict_is_moved_whole_so_that_packing_fails():
    class Plain(Packing):
        def training_step(self, batch):
            pack_padded_sequence(batch["x"], batch["x_lengths"], batch_first=True, enforce_sorted=False)

    with pytest.raises(RuntimeError, match="1D CPU int64"):
        on_gpu().fit(Plain(), iter([dict(resident().batch([0, 1]))]))


def test_a_streamed_or_transformed_batch_keeps_its_held_fields_too():
    model = Packing()
    loader = DataLoader(samples(4), 4, fields=FIELDS, transform=lambda batch: {**batch})
    on_gpu(precision="bf16-true").fit(model, loader)
    assert model.seen == [PLACES]


@pytest.mark.usefixtures("second")
def test_data_built_beforehand_is_uploaded_once_and_to_the_ranks_own_device(mock):
    data, before = resident(200), mock.counts()
    model, loader = Packing(), DataLoader(data, **every_addition())
    on_gpu(1, limit_val_batches=1).validate(model, GPUDataModule(val=data, batch_size=2), verbose=False)
    on_gpu(1, limit_predict_batches=1).predict(model, loader)
    assert data.batch([0]).x.device == torch.device("cuda", 1)
    assert model.seen == [{**PLACES, "x": "cuda:1", "y": "cuda:1"}] * 2
    assert 0.5 < (mock.counts() - before)["bytes pageable to device"] / data.nbytes < 1.5


def test_the_data_module_leaves_the_accelerator_alone_when_training_on_the_cpu(mock):
    model = Packing()
    with mock.counting() as calls:
        trainer(max_steps=1).fit(model, GPUDataModule(samples(), fields=FIELDS))
    assert set(model.seen[0].values()) == {"cpu"}
    assert not any(name.startswith("copies") for name in calls)


@pytest.mark.parametrize("kind", ["Batch", "TupleBatch"])
def test_fabric_leaves_held_fields_in_its_loader_and_in_its_module(kind):
    fabric = Fabric(accelerator="cuda", devices=1, precision="bf16-true")
    batch = next(iter(fabric.setup_dataloaders(DataLoader(dataset(kind), 4))))
    assert places(batch) == fabric.setup(Reporting())(batch) == PLACES


class Reporting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, batch=None, **fields):
        return places(fields or batch)


@pytest.fixture
def ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback())
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    model = DistributedDataParallel(Reporting().cuda(), device_ids=[0])
    with torch.no_grad():
        yield model
    distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["Batch", "TupleBatch"])
def test_ddp_leaves_a_whole_batch_alone_but_moves_one_that_is_unpacked(kind, ddp):
    batch = dataset(kind).batch([0, 1])
    assert ddp(batch) == PLACES
    assert ddp(**batch) == ddp({**batch}) == dict.fromkeys(PLACES, "cuda:0")


@pytest.mark.usefixtures("second")
def test_data_parallel_would_hand_the_whole_batch_to_every_replica():
    batch = resident().batch([0, 1])
    assert [each is batch for each in scatter(batch, [0, 1])] == [True, True]


def test_a_batch_that_is_pinned_as_a_mapping_still_holds_its_fields():
    batch = resident(device="cpu").batch([0, 1])
    pinned = copy.copy(batch)  # As torch 2.4 does it.
    pinned.update({name: value.pin_memory() for name, value in batch.items()})
    assert places(pinned.to("cuda")) == PLACES


@pytest.fixture
def accelerate():
    package = pytest.importorskip("accelerate")
    yield package
    package.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("kind", ["Batch", "TupleBatch"])
def test_accelerate_leaves_held_fields(kind, accelerate):
    accelerator = accelerate.Accelerator()
    assert accelerator.device.type == "cuda"
    loader = accelerator.prepare(DataLoader(dataset(kind), 5, num_workers=2, pin_memory=True))
    assert [places(batch) for batch in loader] == [PLACES] * 2


def test_accelerate_moves_what_streaming_workers_collated_but_for_held_fields(accelerate):
    loader = accelerate.Accelerator().prepare(DataLoader(samples(4), 4, num_workers=1, fields=FIELDS))
    assert [places(batch) for batch in loader] == [PLACES]


@pytest.mark.parametrize("overrides", [False, True])
def test_hugging_faces_trainer_moves_held_fields_unless_one_method_is_overridden(overrides, accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")
    seen = []

    class Scoring(Reporting):
        def forward(self, **fields):
            seen.append(places(fields))
            return {"loss": self.weight.sum()}

    class Holding(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            return inputs.to(self.args.device)

    data = GPUDataset(samples(4), {"id": Field(device="cpu")})
    options = {"remove_unused_columns": False, "dataloader_pin_memory": False, "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    arguments._n_gpu = 1  # With two, it would wrap the model in DataParallel.
    kind = Holding if overrides else transformers.Trainer
    runner = kind(Scoring(), arguments, data_collator=data.collate, train_dataset=data)
    runner.prediction_step(runner.model, next(iter(runner.get_train_dataloader())), prediction_loss_only=True)
    assert seen == [PLACES if overrides else dict.fromkeys(PLACES, "cuda:0")]
