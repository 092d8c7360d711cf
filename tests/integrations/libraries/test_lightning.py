import lightning
import pytest
import torch

import shmloader
from support.datasets import Computed
from support.processes import run, script
from support.training import WIDTH, example, ours_and_stock, regression

QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(WIDTH, 1), []

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])
        self.seen.append((self.current_epoch, batch[1].flatten().tolist(), loss.item()))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_fit():
    def train(cls):
        trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
        trainer.fit(model := Model(), cls(regression(), 4, shuffle=True, num_workers=2))
        return model.seen

    ours, stock = ours_and_stock(train)
    assert ours == stock
    assert len(ours) == 12


@pytest.mark.parametrize("name", ["DataLoader", "StatefulDataLoader"])
def test_sampler_injection_keeps_the_pool_and_the_options(tmp_path, name):
    source = f"""
        import lightning
        from support.proof import in_our_worker
        def load(index):
            info = shmloader.get_batch_info()
            return index, info.epoch, info.param, in_our_worker()
        class Model(lightning.LightningModule):
            def training_step(self, batch, _):
                loader = self.trainer.train_dataloader
                assert type(loader) is shmloader.{name} and loader.max_worker_restarts == 2
                assert (loader.fetch_concurrency, loader.max_bad_samples) == (3, 4)
                index, epoch, param, is_ours = (column[0].item() for column in batch)
                assert is_ours and epoch == self.current_epoch
                indices, params = self.all_gather(index), self.all_gather(param)
                assert indices[0] != indices[1] and params[0] == params[1]
                self.print("step")
            def configure_optimizers(self):
                self.weight = torch.nn.Parameter(torch.ones(1))
                return torch.optim.SGD([self.weight])
        model = Model()
        model.unused, model.automatic_optimization = torch.nn.Linear(1, 1), False
        loader = shmloader.{name}(Computed(8, load), 2, shuffle=True, num_workers=1, batch_seed=1,
                                  batch_param_fn=lambda rng: rng.random(), max_worker_restarts=2,
                                  fetch_concurrency=3, max_bad_samples=4)
        lightning.Trainer(max_epochs=2, devices=2, strategy="ddp_fork", enable_checkpointing=False,
                          **{QUIET}).fit(model, loader)
    """
    assert run(script(tmp_path, source), cwd=tmp_path).stdout.count("step") == 4


@pytest.mark.filterwarnings("ignore:A bad sample")
def test_fit_with_concurrency_a_cache_and_a_batch_that_is_dropped():
    examples = [example(index) for index in range(24)]

    def load(index):
        return None if index < 5 else examples[index]

    cached = shmloader.CachedDataset(Computed(24, load), 1 << 30)
    loader = shmloader.DataLoader(cached, 4, num_workers=2, fetch_concurrency=3, max_bad_samples=5)
    lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET).fit(
        model := Model(), loader
    )
    assert [len(targets) for _, targets, _ in model.seen] == [3, 4, 4, 4, 4] * 2
    assert loader.stats().cache.hits == 19
