"""Each rank goes on from its own state, also through torch.distributed.checkpoint."""

import itertools
import json
import random
from pathlib import Path

import pytest
from test_resume import fixture_loader, fixture_rest
from torch.distributed import checkpoint
from torch.utils import data

from shmloader import StatefulDataLoader
from support.compare import assert_same, seed_everything
from support.datasets import Computed, Counting, Sharded, draws
from support.processes import run, script, torchrun

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*has no state_dict"
)


@pytest.fixture
def become(monkeypatch):
    def become(rank, size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        seed_everything(rank)

    return become


class Shuffler(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(12), 12))


class ByEpoch(data.Sampler):
    def __iter__(self):
        return iter(random.Random(0).sample(range(12), 12))


OWN_TO_A_RANK = {
    "a stream with a state": lambda: StatefulDataLoader(Counting(12, int), 2),
    "a stream": lambda: StatefulDataLoader(Sharded(12, int), 2),
    "a sampler that draws": lambda: StatefulDataLoader(range(12), 2, sampler=Shuffler()),
    "shuffle": lambda: StatefulDataLoader(range(12), 2, shuffle=True),
}


@pytest.mark.parametrize("make", OWN_TO_A_RANK.values(), ids=OWN_TO_A_RANK)
def test_what_is_one_ranks_own_is_refused_on_another(become, make):
    become(0, 2)
    next(iter(saved := make()))
    state = saved.state_dict()
    become(1, 2)
    loader = make()
    with pytest.raises(ValueError, match=r"from rank 0 of 2, and rank 1 of 2.*set_epoch\(1\)"):
        loader.load_state_dict(state)
    loader.set_epoch(1)
    assert len(list(loader)) == 6


def test_a_sampler_with_no_randomness_to_save_takes_any_ranks_state(become):
    become(0, 2)
    next(batches := iter(saved := StatefulDataLoader(range(12), 2, sampler=ByEpoch())))
    state = saved.state_dict()
    become(1, 2)
    (loader := StatefulDataLoader(range(12), 2, sampler=ByEpoch())).load_state_dict(state)
    assert_same(list(loader), list(batches))


def test_a_stream_is_resized_only_between_epochs_and_its_ranks_stay_apart(become):
    def make():
        return StatefulDataLoader(Sharded(4, lambda _: random.random()), None)

    become(0, 2)
    next(batches := iter(saved := make()))
    within = saved.state_dict()
    first = list(batches)
    between, epochs = saved.state_dict(), []
    for rank in range(3):
        become(rank, 3)
        with pytest.raises(ValueError, match="same number of ranks"):
            (loader := make()).load_state_dict(within)
        loader.load_state_dict(between)
        epochs += loader
    assert len({*first, *epochs}) == 3 + 3 * 4


@pytest.mark.parametrize("count", [0, 3, None])
@pytest.mark.parametrize("kind", [Computed, Counting])
def test_distributed_checkpoint_in_one_process(tmp_path, kind, count):
    loader, resumed = (StatefulDataLoader(kind(12, draws), 2, num_workers=2) for _ in range(2))
    list(itertools.islice(batches := iter(loader), count))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert_same(list(resumed), list(loader if count is None else batches))


def test_a_distributed_checkpoint_that_is_saved_in_the_background(tmp_path):
    loader, resumed = (StatefulDataLoader(Counting(12, draws), 2) for _ in range(2))
    next(batches := iter(loader))
    saving = checkpoint.async_save({"loader": loader}, checkpoint_id=tmp_path)
    rest = list(batches)
    saving.result()
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert_same(list(resumed), rest)


@pytest.mark.patches
@pytest.mark.parametrize("name", ["shuffle", "stateful sampler", "stateful stream", "stream"])
def test_a_distributed_checkpoint_of_format_2_resumes(tmp_path, name):
    saved = json.loads((FIXTURES / "state-2.json").read_text())[name]
    checkpoint.save({"job": {"loader": saved["state"]}}, checkpoint_id=tmp_path)
    loader = fixture_loader(name)
    checkpoint.load(job := {"job": {"loader": loader.state_dict()}}, checkpoint_id=tmp_path)
    loader.load_state_dict(job["job"]["loader"])
    assert fixture_rest(loader) == saved["rest"]


SOURCE = """
    import json
    from torch.distributed import checkpoint
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()

    def loaders(seed):
        torch.manual_seed(seed + rank)
        noisy = Computed(48, lambda index: index + torch.rand(()) / 2)
        sampler = torch.utils.data.DistributedSampler(noisy)
        stream = Counting(20, lambda n: 100 * rank + n)
        return {
            "map": shmloader.StatefulDataLoader(noisy, 2, sampler=sampler),
            "stream": shmloader.StatefulDataLoader(stream, 2),
        }

    def record(name, batches):
        with open(f"{name}-{rank}.json", "w") as file:
            json.dump([value for batch in batches for value in batch.tolist()], file)

    if sys.argv[1] == "save":
        saved, resumed = loaders(0), loaders(7)
        running = {name: iter(loader) for name, loader in saved.items()}
        record("had", [next(running["map"]) for _ in range(3)])
        for _ in range(1 + rank):
            next(running["stream"])
        checkpoint.save(saved, checkpoint_id="saved")
        checkpoint.load(resumed, checkpoint_id="saved")
        for name in saved:
            assert torch.equal(torch.cat(list(resumed[name])), torch.cat(list(running[name])))
    else:
        resumed = loaders(7)
        checkpoint.load({"map": resumed["map"]}, checkpoint_id="saved")
        record(sys.argv[1], resumed["map"])
        try:
            checkpoint.load({"stream": resumed["stream"]}, checkpoint_id="saved")
        except ValueError as error:
            print(error)
    leave_process_group()
"""


@pytest.mark.patches
@pytest.mark.long
def test_distributed_checkpoint_on_several_ranks_and_after_a_resize(tmp_path):
    def indices(name):
        files = tmp_path.glob(f"{name}-*.json")
        return [int(value) for file in files for value in json.loads(file.read_text())]

    _, path = script(tmp_path, SOURCE)
    run(torchrun(2, path, "save"), cwd=tmp_path)
    for name, size in (("fewer", 1), ("more", 3)):
        output = run(torchrun(size, path, name), cwd=tmp_path).stdout
        assert sorted(indices("had") + indices(name)) == list(range(48))
        assert output.count("This state is from") == size
