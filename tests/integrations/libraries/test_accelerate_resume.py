"""A prepared loader on two real processes, stopped at each step and resumed in new ones."""

import signal

import accelerate
import pytest

from shmloader import StatefulDataLoader
from support.datasets import Computed, Counting
from support.processes import run, script, torchrun

pytestmark = pytest.mark.timeout(300)

SOURCE = """
    import itertools, json
    import accelerate
    from support.compare import seed_everything

    def own(index):
        return 100 * int(os.environ["RANK"]) + index + torch.rand(())

    CASES = {
        "a stream": (lambda: Sharded(23, int), {}, {}),
        "a stream with a state": (lambda: Counting(23, int), {"num_workers": 2}, {}),
        "split": (lambda: Counting(23, int), {}, {"split_batches": True}),
        "dropped": (lambda: Counting(22, int), {"drop_last": True}, {}),
        "a map, dispatched": (lambda: range(23), {"shuffle": True}, {"dispatch_batches": True}),
        "a map": (lambda: range(23), {"shuffle": True, "num_workers": 1}, {}),
        "augmented": (lambda: Computed(23, own), {"shuffle": True}, {}),
        "each its own": (lambda: Sharded(23, own), {}, {"dispatch_batches": False}),
        "a map, split": (lambda: range(23), {"shuffle": True}, {"split_batches": True}),
    }

    def prepared(name):
        dataset, options, settings = CASES[name]
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **settings)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(shmloader.StatefulDataLoader(dataset(), 4, **options))
        return accelerator, loader, (batch.tolist() for _ in range(9) for batch in loader)

    seed_everything(len(sys.argv[1]) + int(os.environ["RANK"]))
    for name in CASES:
        record = f"{name}-{os.environ['RANK']}.json"
        if sys.argv[1] == "whole":
            accelerator, loader, batches = prepared(name)
            had = []
            for step in range(7):
                accelerator.save_state(f"{name}-{step}")
                accelerator.wait_for_everyone()
                had.append(next(batches))
            with open(record, "w") as file:
                json.dump(had + list(itertools.islice(batches, 9)), file)
            continue
        with open(record) as file:
            whole = json.load(file)
        for step in range(7):
            accelerator, loader, batches = prepared(name)
            accelerator.load_state(f"{name}-{step}")
            got = list(itertools.islice(batches, 9))
            assert got == whole[step : step + 9], (name, step, got, whole)
            loader.close()
        accelerator.print(name)
    leave_process_group()
"""

RESIZED = """
    import accelerate
    loader = shmloader.StatefulDataLoader(range(24), 2)
    loader = accelerate.Accelerator(cpu=True).prepare(loader)
    if os.path.exists("state.pt") and "RANK" not in os.environ:
        loader.load_state_dict(torch.load("state.pt"))
    next(iter(loader))
    torch.save(loader.state_dict(), "state.pt" if os.environ["RANK"] == "0" else os.devnull)
    leave_process_group()
"""


def prepared(dataset, shuffle=None, **settings):
    config = accelerate.DataLoaderConfiguration(**settings)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(StatefulDataLoader(dataset, 2, shuffle))


def values(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_stream_does_not_skip_its_first_batches_twice(dispatches):
    saved, resumed = (
        accelerate.skip_first_batches(prepared(Counting(8, int), dispatch_batches=dispatches), 1)
        for _ in range(2)
    )
    next(batches := iter(saved))
    resumed.load_state_dict(saved.state_dict())
    assert values(resumed) == values(batches) == [[4, 5], [6, 7]]
    assert values(resumed) == values(saved)


@pytest.mark.parametrize("dispatches", [False, True])
def test_skipping_after_a_load_must_agree_with_the_state(dispatches):
    saved, resumed = (prepared(range(8), True, dispatch_batches=dispatches) for _ in range(2))
    next(batches := iter(saved))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"after batch 1\. It cannot start after batch 2"):
        accelerate.skip_first_batches(resumed, 2)
    assert values(accelerate.skip_first_batches(resumed, 1)) == values(batches)
    assert values(resumed) == values(saved)


def test_a_state_from_the_last_step_goes_on_with_the_next_epoch_and_skips_none_of_it():
    saved, resumed = (prepared(range(8), True) for _ in range(2))
    resumed.load_state_dict([saved.state_dict() for _ in saved][-1])
    with pytest.raises(ValueError, match="start from the next"):
        accelerate.skip_first_batches(resumed, len(resumed))
    assert values(resumed) == values(saved)


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_signal_while_it_reads_ahead_saves_only_what_the_loop_has_had(dispatches):
    def interrupting(index):
        signal.raise_signal(signal.SIGUSR1)
        return index

    def save(*_):
        states.append((len(had), loader.state_dict()))

    loader, had, states = prepared(Computed(8, interrupting), dispatch_batches=dispatches), [], []
    before = signal.signal(signal.SIGUSR1, save)
    try:
        for batch in loader:
            had.append(batch.tolist())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(states) == 8
    for count, state in states:
        (resumed := prepared(range(8), dispatch_batches=dispatches)).load_state_dict(state)
        assert values(resumed) == had[count:]


def test_a_state_from_before_the_first_epoch_rolls_back():
    loader = prepared(range(20), True, use_seedable_sampler=True)
    state, first = loader.state_dict(), values(loader)
    loader.load_state_dict(state)
    assert values(loader) == first


def test_each_step_resumes_exactly(tmp_path):
    _, path = script(tmp_path, SOURCE)
    run(torchrun(2, path, "whole"), cwd=tmp_path)
    assert len(run(torchrun(2, path, "resumed"), cwd=tmp_path).stdout.splitlines()) == 9


def test_accelerates_own_sharding_is_not_resumed_on_another_size(tmp_path):
    python, path = script(tmp_path, RESIZED)
    run(torchrun(2, path), cwd=tmp_path)
    error = run([python, path], code=1, cwd=tmp_path).stderr
    assert "to 2 processes, and cannot go on exactly on 1" in error


class Curriculum:
    level = drawn = 0

    def __len__(self):
        return 6

    def __iter__(self):
        while self.drawn < 6:
            self.drawn += 1
            yield 10 * self.level + self.drawn
        self.drawn = 0

    def state_dict(self):
        return {"level": self.level, "drawn": self.drawn}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_what_the_step_did_to_a_sampler_is_saved_although_accelerate_reads_ahead():
    def train(state=None):
        sampler = Curriculum()
        loader = accelerate.Accelerator().prepare(StatefulDataLoader(range(100), sampler=sampler))
        if state:
            loader.load_state_dict(state)
        seen, states = [], []
        for batch in loader:
            sampler.level += 1
            seen.append(batch.item())
            states.append(loader.state_dict())
        return seen, sampler.level, states

    whole, level, states = train()
    for done in range(1, 5):
        assert train(states[done - 1])[:2] == (whole[done:], level)
