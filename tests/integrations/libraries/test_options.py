"""`prefetch_next_epoch`, `num_workers="auto"` and `device`, through other libraries."""

import accelerate
import monai
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from monai import transforms
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

from shmloader import CachedDataset, DataLoader, StatefulDataLoader
from support.compare import assert_same, seed_everything
from support.datasets import Computed, draws
from support.processes import run, script

OPTIONS = {"num_workers": "auto", "prefetch_next_epoch": True, "device": "cpu"}
OPTIONS["persistent_workers"] = True


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("seedable", [False, True])
def test_accelerate_keeps_them_and_they_change_no_batch(cls, seedable):
    def epochs(**options):
        seed_everything(0)
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        options.update(shuffle=True, generator=torch.Generator(), batch_seed=1)
        loader = cls(Computed(24, draws), 2, **options)
        prepared = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)
        batches, stats = [list(prepared) for _ in range(4)], prepared.stats()
        prepared.close()
        accelerate.state.AcceleratorState._reset_state(True)
        return batches, stats

    got, stats = epochs(**OPTIONS)
    assert_same(got, epochs(num_workers=2, persistent_workers=True)[0])
    assert stats.auto_workers and stats.batches_begun_early
    with pytest.warns(UserWarning, match="needs persistent_workers=True") as caught:
        got, stats = epochs(**OPTIONS | {"persistent_workers": False})
    assert sum("persistent" in str(each.message) for each in caught) == 1
    assert_same(got, epochs(num_workers=2)[0])
    assert not stats.batches_begun_early


def test_lightning_keeps_them_when_it_injects_a_sampler(tmp_path):
    source = f"""
        import lightning
        class Model(lightning.LightningModule):
            def training_step(self, batch, _):
                order = list(self.trainer.train_dataloader.sampler)
                assert batch.tolist() == order[2 * _ : 2 * _ + 2]
            def validation_step(self, batch, _):
                assert batch.is_meta
            def transfer_batch_to_device(self, batch, *_):
                return batch
            def on_train_end(self):
                for loader in self.trainer.train_dataloader, self.trainer.val_dataloaders:
                    stats = loader.stats()
                    assert stats.auto_workers and stats.batches_begun_early, stats
                    self.print("kept")
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        model = Model()
        model.unused, model.automatic_optimization = torch.nn.Linear(1, 1), False
        train = DataLoader(range(24), 2, shuffle=True, **{OPTIONS})
        validation = DataLoader(range(12), 2, **{OPTIONS | {"device": "meta"}})
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False,
            enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False,
        ).fit(model, train, validation)
    """
    assert run(script(tmp_path, source)).stdout.split() == ["kept"] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_objects_move_themselves(workers):
    def collate(graphs):
        return Batch.from_data_list(graphs), BatchEncoding({"ids": torch.ones(len(graphs), 3)})

    graphs = [Data(torch.rand(5, 2), torch.randint(5, (2, 4))) for _ in range(4)]
    loader = DataLoader(graphs, 2, num_workers=workers, collate_fn=collate, device="meta")
    for batch, encoding in loader:
        assert isinstance(batch, Batch) and type(encoding) is BatchEncoding
        assert batch.x.is_meta and batch.edge_index.is_meta and encoding.ids.is_meta
        assert (batch.num_graphs, batch.x.shape) == (2, (10, 2))
    assert all(graph.x.is_cpu for graph in graphs)


@pytest.mark.parametrize("workers", [0, 2])
def test_monais_random_transforms_are_kept_off_threads(workers):
    pixels = torch.arange(64.0 * 64).reshape(1, 64, 64)
    rows, keys = [{"image": pixels, "mask": pixels}] * 32, ["image", "mask"]
    steps = [*[transforms.Identityd(keys)] * 17, transforms.RandSpatialCropd(keys, (8, 8))]
    options = {"batch_size": 8, "num_workers": workers, "fetch_concurrency": 8}
    with pytest.raises(ValueError, match=r"fetch_concurrency.*RandSpatialCropd"):
        next(iter(DataLoader(monai.data.Dataset(rows, transforms.Compose(steps)), **options)))
    reading = monai.data.Dataset(rows, transforms.Compose(steps[:-1]))
    batches = list(DataLoader(CachedDataset(reading, 0, steps[-1]), **options))
    assert [torch.equal(batch["image"], batch["mask"]) for batch in batches] == [True] * 4


def test_a_sampler_that_lightning_has_wrapped_gets_a_head_start():
    def epochs(**options):
        weighted = torch.utils.data.WeightedRandomSampler([1] * 24, 24, generator=torch.Generator())
        sampler = DistributedSamplerWrapper(weighted, num_replicas=2, rank=1)
        options.update(num_workers=2, persistent_workers=True)
        with DataLoader(range(24), 2, sampler=sampler, **options) as loader:
            batches = [loader.set_epoch(epoch) or list(loader) for epoch in range(3)]
            return batches, loader.stats().batches_begun_early

    got, begun = epochs(prefetch_next_epoch=True)
    assert_same(got, epochs()[0])
    assert begun == 4
