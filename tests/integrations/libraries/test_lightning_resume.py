"""A run that is resumed from any checkpoint trains on the batches of one that never stopped."""

import gc
import json
import os
import random
import weakref

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from test_lightning import QUIET

from shmloader import DataLoader, StatefulDataLoader
from support.compare import seed_everything
from support.datasets import Computed, Counting, Sharded
from support.processes import run, script
from support.samplers import REPEATABLE, VARYING_BY_CALL, InPlace, OfSixteen, ShufflesOnAndSaves

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning",
    "ignore:.*has no state_dict",
    "error:The checkpoint's state",
)


class Model(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.make_loader, self.seen = (
            torch.nn.Parameter(torch.ones(1)),
            make_loader,
            [],
        )
        self.generator = torch.Generator().manual_seed(int(torch.randint(99, ())))

    def train_dataloader(self):
        return self.make_loader(self)

    def training_step(self, batch, _):
        self.seen.append((self.current_epoch, repr(batch)))
        return self.weight.sum()

    def validation_step(self, batch, _):
        pass

    def val_dataloader(self):
        return [[0]]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def augmented(index):
    return index + torch.rand(())


def shuffled(length=8, **options):
    return StatefulDataLoader(Computed(length, augmented), 2, True, **options)


def distributed(**options):
    sampler = torch.utils.data.DistributedSampler(range(8), 1, 0)
    return StatefulDataLoader(Computed(8, augmented), 2, sampler=sampler, batch_seed=1, **options)


def stream(cls, **options):
    return StatefulDataLoader(cls(7, augmented), 2, **options)


def reload(every):
    return {"reload_dataloaders_every_n_epochs": every}


RUNS = {
    "shuffled": (lambda _: shuffled(), {}),
    "limited": (lambda _: shuffled(12, num_workers=2), {"limit_train_batches": 4}),
    "distributed": (lambda _: distributed(num_workers=2), {}),
    "by steps": (lambda _: shuffled(), {"max_steps": 14}),
    "prefetched": (
        lambda _: distributed(num_workers=1, persistent_workers=True, prefetch_next_epoch=True),
        {},
    ),
    "no length": (lambda _: stream(Sharded), {}),
    "no length, a state": (lambda _: stream(Counting, num_workers=2), {}),
    "no length, limited": (lambda _: stream(Sharded), {"limit_train_batches": 2}),
    "two loaders": (lambda _: [shuffled(), shuffled(6)], {}),
    "reloaded": (lambda _: shuffled(), reload(1)),
    "reloaded, by steps": (lambda _: shuffled(), reload(1) | {"max_steps": 14}),
    "reloaded, distributed": (lambda _: distributed(), reload(1)),
    "reloaded, no length": (lambda _: stream(Sharded, num_workers=1), reload(1)),
    "reloaded, growing": (lambda model: shuffled(4 + 2 * model.current_epoch), reload(1)),
    "reloaded, one generator": (lambda model: shuffled(generator=model.generator), reload(1)),
    "reloaded rarely, new generators": (
        lambda _: shuffled(generator=torch.Generator().manual_seed(0)),
        reload(2),
    ),
}
SAVED = {
    "by steps": {"every_n_train_steps": 1},
    "after validation": {"save_on_train_epoch_end": False},
    "after the epoch": {"save_on_train_epoch_end": True},
}


@pytest.mark.each_value
@pytest.mark.parametrize("when", SAVED)
@pytest.mark.parametrize(("make_loader", "settings"), RUNS.values(), ids=RUNS)
def test_resume_through_a_checkpoint(tmp_path, when, make_loader, settings):
    def fit(seed, path=None):
        seed_everything(seed)
        saver = ModelCheckpoint(tmp_path / str(seed), "{step}", save_top_k=-1, **SAVED[when])
        trainer = lightning.Trainer(max_epochs=4, callbacks=[saver], **settings, **QUIET)
        trainer.fit(model := Model(make_loader), ckpt_path=path)
        return model.seen

    whole = fit(0)
    paths = sorted((tmp_path / "0").iterdir())
    assert len(paths) >= 3
    assert len({batch for _, batch in whole}) == len(whole)
    for seed, path in enumerate(paths, 1):
        step = int(path.stem.partition("=")[2])
        assert fit(seed, path) == whole[step:], step


class Saver(lightning.Callback):
    """Saves in a hook, as an exception or a signal may."""

    def __init__(self, folder, hook):
        self.folder, self.saved = folder, []
        setattr(self, hook, self.save)

    def save(self, trainer, model, *_):
        trainer.save_checkpoint(path := self.folder / f"{len(model.seen)}.ckpt")
        self.saved.append((path, trainer.global_step))


def fit_and_save(folder, hook, make_loader, settings, seed=0, path=None):
    seed_everything(seed)
    saver = Saver(folder / str(seed), hook)
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[saver], enable_checkpointing=False, **settings, **QUIET
    )
    trainer.fit(model := Model(make_loader), ckpt_path=path)
    return model.seen, saver.saved


@pytest.mark.each_value
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_before_backward"])
@pytest.mark.parametrize("name", ["shuffled", "limited", "no length", "two loaders", "reloaded"])
def test_a_batch_that_was_not_trained_on_comes_again(tmp_path, name, hook):
    whole, saved = fit_and_save(tmp_path, hook, *RUNS[name])
    for path, step in saved:
        seen, again = fit_and_save(tmp_path, "on_train_start", *RUNS[name], 1, path)
        assert seen == whole[step:], step
        # 2.4 forgets that a resumed epoch had begun, until it has begun it again.
        if not lightning.__version__.startswith("2.4."):
            assert fit_and_save(tmp_path, hook, *RUNS[name], 2, again[0][0])[0] == seen, step


def fit_with_sampler(folder, kind, when, workers, path=None, epoch=None, **settings):
    def make_loader(_):
        loader = StatefulDataLoader(range(16), 8, sampler=kind(), num_workers=workers)
        if epoch is not None:
            loader.set_epoch(epoch)
        return loader

    seed_everything(bool(path))
    saver = ModelCheckpoint(folder / str(bool(path)), "{step}", save_top_k=-1, **SAVED[when])
    trainer = lightning.Trainer(max_epochs=4, callbacks=[saver], **settings, **QUIET)
    trainer.fit(model := Model(make_loader), ckpt_path=path)
    return model.seen


@pytest.mark.pairwise
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("when", SAVED)
@pytest.mark.parametrize("kind", REPEATABLE)
def test_a_sampler_goes_on_from_the_end_of_an_epoch(tmp_path, kind, when, workers):
    whole = fit_with_sampler(tmp_path, kind, when, workers)
    for step in (2, 4):
        path = tmp_path / "False" / f"step={step}.ckpt"
        assert fit_with_sampler(tmp_path, kind, when, workers, path) == whole[step:], step


@pytest.mark.each_value
@pytest.mark.parametrize("settings", [reload(1), reload(3), {"limit_train_batches": 1}], ids=str)
@pytest.mark.parametrize("kind", REPEATABLE[:4])
def test_a_sampler_goes_on_where_epochs_are_reloaded_or_cut_short(tmp_path, kind, settings):
    whole = fit_with_sampler(tmp_path, kind, "after the epoch", 1, **settings)
    for path in (tmp_path / "False").iterdir():
        seen = fit_with_sampler(tmp_path, kind, "after the epoch", 1, path, **settings)
        assert seen == whole[int(path.stem.partition("=")[2]) :], path.name


@pytest.mark.parametrize("kind", REPEATABLE)
def test_the_same_loader_may_be_reloaded_and_fitted_again(kind):
    def fit(*epochs, **settings):
        seed_everything(0)
        loader = StatefulDataLoader(range(16), 8, sampler=kind())
        trainer = lightning.Trainer(enable_checkpointing=False, max_epochs=1, **settings, **QUIET)
        model = Model(lambda _: loader)
        for trainer.fit_loop.max_epochs in epochs:
            trainer.fit(model)
        return model.seen

    assert len(whole := fit(4)) == 8
    assert fit(4, **reload(1)) == fit(2, 4) == whole


class Pairs:
    """A batch sampler with no length."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        return map(list, zip(indices, indices, strict=False))


@pytest.mark.parametrize("when", SAVED)
def test_a_batch_sampler_with_no_length_is_told_its_epoch(tmp_path, when):
    def make_loader(_):
        sampler = torch.utils.data.DistributedSampler(range(6), 1, 0)
        return StatefulDataLoader(Computed(6, augmented), batch_sampler=Pairs(sampler))

    test_resume_through_a_checkpoint(tmp_path, when, make_loader, {})


@pytest.mark.each_value
@pytest.mark.parametrize("when", SAVED)
@pytest.mark.parametrize("kind", [*VARYING_BY_CALL, ShufflesOnAndSaves])
def test_a_set_epoch_whose_earlier_calls_matter_is_exact(tmp_path, kind, when):
    test_a_sampler_goes_on_from_the_end_of_an_epoch(tmp_path, kind, when, workers=0)


class Unrepeatable(OfSixteen):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(16), 16))


@pytest.mark.parametrize("when", ["by steps", "after the epoch"])
def test_a_sampler_that_cannot_repeat_itself_is_refused_and_the_way_on_works(tmp_path, when):
    arguments = tmp_path, Unrepeatable, when, 0
    fit_with_sampler(*arguments)
    path = tmp_path / "False" / ("step=3.ckpt" if when == "by steps" else "step=4.ckpt")
    with pytest.raises(ValueError, match=r"state_dict\(\).*set_epoch\(2\)"):
        fit_with_sampler(*arguments, path)
    assert [epoch for epoch, _ in fit_with_sampler(*arguments, path, epoch=2)] == [2, 2, 3, 3]


@pytest.mark.pairwise
@pytest.mark.parametrize("cls", ["Model", "Scheduled"])
@pytest.mark.parametrize("settings", [{}, reload(1)], ids=str)
@pytest.mark.parametrize("when", SAVED)
def test_a_sampler_with_no_length_that_shuffles_in_place(tmp_path, when, settings, cls):
    def fit(seed, path=None):
        seed_everything(seed)
        sampler = InPlace()
        saver = ModelCheckpoint(tmp_path / str(seed), "{step}", save_top_k=-1, **SAVED[when])
        trainer = lightning.Trainer(max_epochs=3, callbacks=[saver], **settings, **QUIET)
        model = globals()[cls](
            lambda _: StatefulDataLoader(range(16), batch_sampler=Pairs(sampler))
        )
        trainer.fit(model, ckpt_path=path)
        return model.seen

    whole = fit(0)
    for step in (3, 8, 13, 16) if when == "by steps" else (8, 16):
        assert fit(1, tmp_path / "0" / f"step={step}.ckpt") == whole[step:], step


class Scheduled(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def plain(_):
    return DataLoader(Computed(8, augmented), 2, batch_seed=1)


@pytest.mark.each_value
@pytest.mark.parametrize("when", ["by steps", "after the epoch"])
@pytest.mark.parametrize("name", ["shuffled", "no length", "no length, a state", "reloaded"])
def test_resume_when_the_schedule_counts_its_steps(tmp_path, name, when):
    def fit(seed, path=None):
        seed_everything(seed)
        saver = ModelCheckpoint(tmp_path / str(seed), "{step}", save_top_k=-1, **SAVED[when])
        trainer = lightning.Trainer(max_epochs=3, callbacks=[saver], **RUNS[name][1], **QUIET)
        trainer.fit(model := Scheduled(RUNS[name][0]), ckpt_path=path)
        return model.seen

    whole = fit(0)
    for step in (2, 4, 7) if when == "by steps" else (4, 8):
        assert fit(1, tmp_path / "0" / f"step={step}.ckpt") == whole[step:], step


@pytest.mark.parametrize("cls", [Model, Scheduled])
@pytest.mark.parametrize("make_loader", [plain, RUNS["shuffled"][0]], ids=["plain", "stateful"])
def test_a_new_loader_goes_on_counting_the_epochs(tmp_path, make_loader, cls):
    def start(epochs, **settings):
        seed_everything(0)
        trainer = lightning.Trainer(
            max_epochs=epochs, enable_checkpointing=False, **settings, **QUIET
        )
        return trainer, cls(make_loader)

    trainer, whole = start(4)
    trainer.fit(whole)
    trainer, reloaded = start(4, **reload(1))
    trainer.fit(reloaded)
    trainer, twice = start(2)
    trainer.fit(twice)
    trainer.save_checkpoint(tmp_path / "two.ckpt")
    trainer.fit_loop.max_epochs = 4
    trainer.fit(twice)
    assert twice.seen == reloaded.seen == whole.seen
    trainer, resumed = start(4)
    trainer.fit(resumed, ckpt_path=tmp_path / "two.ckpt")
    assert resumed.seen == whole.seen[8:]


def test_set_epoch_goes_past_a_stream_that_does_not_repeat_itself(tmp_path):
    def make_loader(epoch=None):
        loader = StatefulDataLoader(Sharded(4, lambda _: os.urandom(8)), 2)
        if epoch is not None:
            loader.set_epoch(epoch)
        return lambda _: loader

    _, ((path, _), *_) = fit_and_save(tmp_path, "on_train_batch_end", make_loader(), {})
    with pytest.raises(ValueError, match=r"set_epoch\(1\)"):
        fit_and_save(tmp_path, "on_train_end", make_loader(), {}, 1, path)
    seen, _ = fit_and_save(tmp_path, "on_train_end", make_loader(1), {}, 1, path)
    assert [epoch for epoch, _ in seen] == [1, 1]


OWN_STREAMS = f"""
    import json, lightning
    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            self.print(json.dumps(self.all_gather(batch).reshape(-1).tolist()))
            return self.linear.weight.sum()
        def train_dataloader(self):
            torch.manual_seed(len(sys.argv) + self.global_rank)
            stream = Counting(4, lambda n: 100 * self.global_rank + n + torch.rand(()))
            return shmloader.StatefulDataLoader(stream)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    model = Model()
    model.linear = torch.nn.Linear(1, 1, bias=False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "{{step}}", save_top_k=-1,
                                                        every_n_train_steps=3)
    lightning.Trainer(max_epochs=2, devices=2, callbacks=[saver], strategy="ddp_fork", **{QUIET}
    ).fit(model, ckpt_path=(sys.argv[1:] or [None])[0])
"""


def test_each_rank_resumes_its_own_stream(tmp_path):
    command = script(tmp_path, OWN_STREAMS)
    whole = run(command, cwd=tmp_path).stdout.splitlines()
    assert len(whole) == 8
    assert run([*command, "step=3.ckpt"], cwd=tmp_path).stdout.splitlines() == whole[3:]


def test_another_batch_size_on_one_device(tmp_path):
    def fit(size, *resumed):
        loader = StatefulDataLoader(range(12), size, True, collate_fn=list)
        seen, saved = fit_and_save(tmp_path, "on_train_batch_end", lambda _: loader, {}, *resumed)
        return [(epoch, json.loads(batch)) for epoch, batch in seen], saved

    first, saved = fit(2)
    steps = first[:2] + fit(3, 1, saved[1][0])[0]
    for epoch in range(2):
        assert sorted(n for at, batch in steps if at == epoch for n in batch) == list(range(12))


def test_a_loader_that_refers_to_its_model_is_freed():
    def make_loader(model):
        return StatefulDataLoader(range(4), collate_fn=lambda _: model.current_epoch)

    trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(Model(make_loader))
    loader = weakref.ref(trainer.train_dataloader)
    del trainer
    gc.collect()
    assert loader() is None


RESIZED = f"""
    import json, lightning
    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            ranks = self.all_gather(batch).reshape(-1).tolist()
            self.print(json.dumps([self.current_epoch, sorted(ranks)]))
            return self.linear.weight.sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    name, devices, size, source = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    model = Model()
    model.linear = torch.nn.Linear(1, 1, bias=False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(name, "{{step}}", save_top_k=-1,
                                                        every_n_train_steps=1)
    lightning.Trainer(max_epochs=3, devices=devices, callbacks=[saver],
                      strategy="ddp_fork" if devices > 1 else "auto", **{QUIET}
    ).fit(model, shmloader.StatefulDataLoader(range(48), size, True), ckpt_path=source or None)
"""


@pytest.mark.timeout(300)
def test_resume_on_another_number_of_devices(tmp_path):
    def fit(*arguments):
        out = run([*script(tmp_path, RESIZED), *arguments], cwd=tmp_path).stdout
        return [json.loads(line) for line in out.splitlines()]

    def require_whole_epochs(steps):
        for epoch in range(3):
            had = [index for at, indices in steps if at == epoch for index in indices]
            assert sorted(had) == list(range(48))

    two = fit("two", 2, 3, "")
    three = fit("three", 3, 1, "two/step=11.ckpt")
    require_whole_epochs(two[:11] + three)
    require_whole_epochs(two[:11] + three[:2] + fit("one", 1, 5, "three/step=13.ckpt"))
    require_whole_epochs(two[:8] + fit("at the end", 3, 2, "two/step=8.ckpt"))
