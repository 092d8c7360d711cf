import itertools
import sys
import warnings

import accelerate
import datasets
import pytest
import torch
import transformers
from accelerate import skip_first_batches

import shmloader
from shmloader import CachedDataset, DataLoader, StatefulDataLoader, get_batch_info
from support.compare import assert_same, seed_everything
from support.datasets import Computed, Later, Sharded, draws
from support.processes import run, script
from support.proof import carried_by_our_pool, in_our_worker
from support.training import WIDTH, example, fit, ours_and_stock, regression


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def prepare(loader, **configuration):
    config = accelerate.DataLoaderConfiguration(**configuration)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def test_prepare_keeps_the_pool():
    def train(cls):
        loader = prepare(cls(regression(), 4, shuffle=True, num_workers=2))
        return fit(torch.nn.Linear(WIDTH, 1), [*loader, *loader])

    ours, stock = ours_and_stock(train)
    assert ours == stock
    assert not next(
        iter(prepare(torch.utils.data.DataLoader(Computed(1, in_our_worker), num_workers=1)))
    )


def test_prepare_keeps_the_pool_if_accelerate_is_imported_later(tmp_path):
    source = """
        from support.proof import in_our_worker
        loader = DataLoader(Computed(1, in_our_worker), num_workers=1)
        assert "accelerate" not in sys.modules
        import accelerate
        print(*accelerate.Accelerator(cpu=True).prepare(loader))
    """
    assert run(script(tmp_path, source)).stdout == "tensor([True])\n"


def described(index):
    return draws(index), get_batch_info().param, get_batch_info().epoch


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dataset", [Computed, Sharded])
def test_options_survive_prepare_and_skip_first_batches(dataset, prepared):
    def make():
        options = {"batch_seed": 1, "batch_param_fn": lambda rng: rng.random(), "num_workers": 2}
        return DataLoader(dataset(12, described), 2, **options)

    reference = make()
    first, second = list(reference), list(reference)
    loader = prepare(make()) if prepared else make()
    assert_same(list(loader), first)
    assert_same(list(skip_first_batches(loader, 2)), second[2:])


@pytest.mark.parametrize(
    "config", [{}, {"use_stateful_dataloader": True}, {"use_seedable_sampler": True}]
)
@pytest.mark.parametrize("after", [0, 3, 5, 6, 8])
def test_resume_after_prepare(config, after):
    def make(seed):
        seed_everything(seed)
        options = {"shuffle": True, "num_workers": 2, "batch_seed": 1}
        loader = StatefulDataLoader(
            Computed(12, lambda i: (draws(i), get_batch_info().epoch)), 2, **options
        )
        return prepare(loader, data_seed=0, **config)

    def endless(loader):
        return (batch for _ in range(9) for batch in loader)

    batches = endless(loader := make(0))
    list(itertools.islice(batches, after))
    twin = make(1)
    twin.load_state_dict(loader.state_dict())
    assert_same(*(list(itertools.islice(each, 14)) for each in (endless(twin), batches)))


@pytest.mark.parametrize("dispatch", [False, True])
def test_stats_of_a_prepared_loader(installed, dispatch):
    installed()
    for cls in (DataLoader, torch.utils.data.DataLoader):
        list(loader := prepare(cls(range(12), 4, num_workers=1), dispatch_batches=dispatch))
        assert shmloader.stats(loader).batches == 3


def test_the_epoch_advances_after_a_break_and_can_be_set():
    loader = prepare(DataLoader(Computed(4, lambda _: get_batch_info().epoch)))
    assert [int(next(iter(loader))) for _ in range(3)] == [0, 1, 2]
    loader.set_epoch(0)
    assert int(next(iter(loader))) == 0


def table():
    rows = [example(index) for index in range(24)]
    columns = {"features": [x.tolist() for x, _ in rows], "labels": [y.tolist() for _, y in rows]}
    return datasets.Dataset.from_dict(columns)


def stream():
    return table().to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5)


@pytest.mark.parametrize("make", [table, stream])
def test_datasets(make):
    def train(cls):
        dataset = make().with_format("torch")
        loader, batches = cls(dataset, 4, num_workers=2, persistent_workers=True), []
        for epoch in range(2):
            getattr(dataset, "set_epoch", int)(epoch)
            batches += [(batch["features"], batch["labels"]) for batch in loader]
        return fit(torch.nn.Linear(WIDTH, 1), batches)

    ours, stock = ours_and_stock(train)
    assert ours == stock
    assert len(ours) == 12


@pytest.mark.pairwise
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("after", [2, 6, 7, 9])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_streaming_dataset_resumes_from_its_own_state(options, after, sets_epoch):
    def make():
        dataset = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(num_shards=4)
        return StatefulDataLoader(dataset, 4, **options)

    def steps(loader, first):
        for epoch in range(first, 4):
            if sets_epoch:
                loader.dataset.set_epoch(epoch)
            yield from (batch["n"].tolist() for batch in loader)
            yield None

    running = steps(loader := make(), 0)
    done = list(itertools.islice(running, after))
    twin = make()
    twin.load_state_dict(loader.state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no state_dict")
        assert list(steps(twin, done.count(None))) == list(running)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streaming_dataset_loses_nothing_from_its_shuffle_buffer(workers):
    def make():
        dataset = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(num_shards=4)
        return StatefulDataLoader(dataset.shuffle(1, buffer_size=8), None, num_workers=workers)

    list(itertools.islice(batches := iter(loader := make()), 5))
    (twin := make()).load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="leaves its shuffle buffer out"):
        assert list(twin) == list(batches)


def test_installed_options_go_on_after_skip_first_batches(installed):
    installed(batch_seed=1)
    loader = prepare(torch.utils.data.DataLoader(Computed(8, lambda _: torch.rand(())), 2))
    assert_same(list(accelerate.skip_first_batches(loader, 1)), list(loader)[1:])


def test_under_run_accelerate_may_be_the_first_to_import_torch(tmp_path):
    (tmp_path / "train.py").write_text(
        "from accelerate import Accelerator, skip_first_batches\n"
        "import shmloader\n"
        "loader = Accelerator(cpu=True).prepare(shmloader.StatefulDataLoader(range(3)))\n"
        "print(skip_first_batches(loader, 0).state_dict()['format'])\n"
    )
    command = [sys.executable, "-m", "shmloader", "run", "train.py"]
    assert run(command, cwd=tmp_path).stdout == "shmloader\n"


def test_without_hooks_what_needs_them_is_refused(tmp_path):
    source = """
        import accelerate, lightning, pytest
        accelerator = accelerate.Accelerator(cpu=True)
        assert len(accelerator.prepare(DataLoader(range(4)))) == 4
        with pytest.raises(RuntimeError, match="accelerate would drop.*SHMLOADER_PATCH=0"):
            accelerator.prepare(DataLoader(range(4), batch_seed=1))
        with pytest.raises(RuntimeError, match="Lightning.*SHMLOADER_PATCH=0"):
            shmloader.StatefulDataLoader(range(4)).state_dict()
    """
    run(script(tmp_path, source), SHMLOADER_PATCH="0")


class Regressor(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(features), labels)}


@pytest.mark.parametrize("make", [table, stream])
def test_trainer(tmp_path, installed, make):
    def train():
        seed_everything(0)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=5,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            dataloader_num_workers=2,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = Regressor(WIDTH, 1)
        trainer = transformers.Trainer(model, arguments, train_dataset=make())
        loss = trainer.train().training_loss
        return (loss, model.weight.detach()), trainer.callback_handler.train_dataloader

    stock, _ = train()
    installed()
    with carried_by_our_pool():
        ours, loader = train()
    assert_same(ours, stock)
    assert shmloader.stats(loader).batches > 0


DECORATORS = {
    "wraps": "functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))",
    "closure": "lambda *args, **kwargs: inner(*args, **kwargs)",
    "partial": "functools.partial(inner)",
}


@pytest.mark.parametrize("decorated", DECORATORS.values(), ids=DECORATORS)
def test_another_library_may_have_decorated_accelerates_functions(tmp_path, decorated):
    source = f"""
        import functools
        import accelerate
        from accelerate import data_loader
        from support.proof import in_our_worker
        def decorate(inner):
            return {decorated}
        data_loader.prepare_data_loader = decorate(data_loader.prepare_data_loader)
        loader = DataLoader(Computed(1, in_our_worker), num_workers=1)
        print(*accelerate.Accelerator(cpu=True).prepare(loader))
        print(*data_loader.prepare_data_loader(loader))
    """
    assert run(script(tmp_path, source)).stdout == "tensor([True])\n" * 2


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize("workers", [0, 2])
def test_concurrency_a_cache_and_bad_samples_survive_prepare(workers):
    cached = CachedDataset(Later(12, lambda index: None if 1 < index < 5 else index), 1 << 20)
    options = {"num_workers": workers, "fetch_concurrency": 4, "max_bad_samples": 3}
    loader = prepare(DataLoader(cached, 2, **options))
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == [0, 1, *range(5, 12)]
    assert (loader.stats().cache.hits, len(loader.stats().bad_samples)) == (9, 3)
