"""Two workers of a local Ray cluster fail within an epoch, and restart from a checkpoint."""

import json
import tempfile

import pytest

from support.namespaces import on_its_own_machine
from support.processes import run, script

SOURCE = """
    import json, tempfile
    import ray.train
    from ray.train.torch import TorchTrainer, prepare_data_loader
    from support.proof import in_our_worker

    FOLDER = os.getcwd()

    def sample(index):
        assert in_our_worker(index)
        return None if index == 7 else index + shmloader.get_batch_info().param + torch.rand(()) / 4

    def make_loader():
        return shmloader.StatefulDataLoader(
            Computed(24, sample), 2, shuffle=True, num_workers=1, persistent_workers=True,
            multiprocessing_context="fork", max_bad_samples=1, batch_param_fn=lambda rng: 0.5)

    def steps(loader, first):
        for epoch in range(first, 2):
            loader.sampler.set_epoch(epoch)
            yield from ((epoch, batch.tolist()) for batch in loader)

    def train():
        rank = ray.train.get_context().get_world_rank()

        def record(name, steps):
            with open(f"{FOLDER}/{name}-{rank}.json", "w") as file:
                json.dump(list(steps), file)

        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                state = torch.load(f"{folder}/loader-{rank}.pt")
            (loader := prepare_data_loader(make_loader())).load_state_dict(state)
            record("loaded after", steps(loader, 0))
            (loader := make_loader()).load_state_dict(state)
            record("loaded before", steps(prepare_data_loader(loader), 0))
            return
        on_cpu = ray.train.torch.get_device
        ray.train.torch.get_device = lambda: torch.device("meta")
        moving = prepare_data_loader(make_loader(), auto_transfer=False)
        assert next(iter(moving)).is_meta and not moving._may_use_side_stream
        ray.train.torch.get_device = on_cpu
        del moving
        loader = prepare_data_loader(make_loader())
        assert loader.persistent_workers and len(loader) == 6
        running = steps(loader, 0)
        record("had", [next(running), next(running)])
        with tempfile.TemporaryDirectory() as folder:
            torch.save(loader.state_dict(), f"{folder}/loader-{rank}.pt")
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder))
        record("rest", running)
        assert shmloader.stats(loader).batches == 6
        assert ray.train.get_all_reported_checkpoints()
        torch.distributed.barrier()
        raise RuntimeError("The first attempt ends here.")

    ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False,
             object_store_memory=80 << 20, _temp_dir=sys.argv[1])
    restarts = ray.train.FailureConfig(max_failures=1)
    TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=FOLDER, failure_config=restarts),
    ).fit()
    ray.shutdown()
"""


@pytest.mark.timeout(300)
def test_a_prepared_loader_keeps_its_pool_its_options_and_its_place(tmp_path):
    # Without this file, Ray asks the clouds' metadata servers where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # The paths of Ray's sockets must be.
        run(
            on_its_own_machine([*script(tmp_path, SOURCE), short]),
            timeout=280,
            cwd=tmp_path,
            HOME=str(tmp_path),
            GLOO_SOCKET_IFNAME="lo",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps it to loopback.
        )

    def steps(name):
        return [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in range(2)]

    assert steps("loaded after") == steps("loaded before") == steps("rest")
    every = [step for of_rank in steps("had") + steps("rest") for step in of_rank]
    for epoch in range(2):
        values = [value for at, batch in every if at == epoch for value in batch]
        assert sorted(map(int, values)) == [index for index in range(24) if index != 7]
        assert all(value % 1 >= 0.5 for value in values)
