import json

import pytest

from support.processes import run, script, torchrun

TRAIN = """
    import contextlib, json
    from torch import distributed
    from support.proof import carried_by_our_pool
    from support.training import WIDTH, fit, regression

    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model, losses = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, 1)), []
    sampler = torch.utils.data.DistributedSampler(regression())
    loader = torch.utils.data.DataLoader(regression(), 4, sampler=sampler, num_workers=2)
    with carried_by_our_pool() if sys.argv[1] == "ours" else contextlib.nullcontext():
        for epoch in range(3):
            sampler.set_epoch(epoch)
            losses += fit(model, loader)
    load = lambda _: (torch.rand(1).item(), shmloader.get_batch_info().param)
    options = {"batch_seed": 0, "batch_param_fn": lambda rng: rng.random()}
    (seeded,) = DataLoader(Computed(1, load), None, **options)
    with open(f"{sys.argv[1]}-{distributed.get_rank()}.json", "w") as file:
        json.dump([losses, *seeded], file)
    leave_process_group()
"""


def test_an_unchanged_script_on_two_ranks(tmp_path):
    _, path = script(tmp_path, TRAIN)
    run(torchrun(2, path, "stock"), cwd=tmp_path)
    run(torchrun(2, "-m", "shmloader", "run", path, "ours"), cwd=tmp_path)
    ours, stock = (
        [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        for name in ("ours", "stock")
    )
    assert ours == stock
    losses, drawn, params = zip(*ours, strict=True)
    assert len(losses[0]) == 9
    assert losses[0] != losses[1]
    assert drawn[0] != drawn[1]
    assert params[0] == params[1]


RESUME = """
    import itertools, json
    from torch import distributed

    distributed.init_process_group("gloo")
    name, size, source, steps = sys.argv[1], int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
    sampler = torch.utils.data.DistributedSampler(range(61), seed=3)
    loader = shmloader.StatefulDataLoader(range(61), size, sampler=sampler, num_workers=1)
    loader.set_epoch(4)
    if source:
        loader.load_state_dict(torch.load(source))
    had = [None] * distributed.get_world_size()
    distributed.all_gather_object(had, [b.tolist() for b in itertools.islice(loader, steps)])
    if distributed.get_rank() == len(had) - 1:
        torch.save(loader.state_dict(), name)
        print(json.dumps(had))
    loader.set_epoch(5)
    assert steps or torch.cat(list(loader)).tolist() == list(sampler)
    leave_process_group()
"""


@pytest.mark.release
def test_an_epoch_goes_on_from_two_processes_to_three_and_to_one(tmp_path):
    _, path = script(tmp_path, RESUME)

    def job(processes, *arguments):
        ranks = json.loads(run(torchrun(processes, path, *arguments), cwd=tmp_path).stdout)
        assert len({len(batches) for batches in ranks}) == 1
        return [index for batches in ranks for batch in batches for index in batch]

    first = job(2, "two.pt", 4, "", 3)
    second = job(3, "three.pt", 2, "two.pt", 2)
    last = job(1, "one.pt", 5, "three.pt", "null")
    assert (len(first), len(second)) == (24, 12)
    assert sorted(first + second + last) == list(range(61))
