import json
import sys

from support.processes import run, script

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
    distributed.destroy_process_group()
"""


def test_an_unchanged_script_on_two_ranks(tmp_path):
    _, path = script(tmp_path, TRAIN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1"]
    run([*torchrun, path, "stock"], cwd=tmp_path)
    run([*torchrun, "-m", "shmloader", "run", path, "ours"], cwd=tmp_path)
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
