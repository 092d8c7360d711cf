"""Lightning saves from a signal handler when SLURM ends a job, wherever the other ranks are."""

import json
import zipfile

import pytest
from test_lightning import QUIET
from torch.utils.data import BatchSampler, DistributedSampler

from support.processes import eventually, run, script, started

JOB = f"""
    import json, lightning, pathlib

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1, bias=False)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            if kind == "stream":
                stream = Counting(12, lambda n: 100 * self.global_rank + n)
                return shmloader.StatefulDataLoader(stream, 2)
            sampler = torch.utils.data.DistributedSampler(range(24))
            return shmloader.StatefulDataLoader(range(24), 2, sampler=sampler, num_workers=1)

        def training_step(self, batch, _):
            with open(f"{{phase}}-{{self.global_rank}}.jsonl", "a") as file:
                print(json.dumps(batch.tolist()), file=file)
            if phase == "signalled" and self.global_step == 8 and self.global_rank == 0:
                signal.signal(signal.SIGUSR1, lambda *_: self.trainer.save_checkpoint("saved.ckpt"))
                assert eventually(pathlib.Path("in backward").exists, 30)
                signal.raise_signal(signal.SIGUSR1)
            return self.linear(batch[:, None].float()).sum()

        def on_before_backward(self, loss):
            # This rank then stays in backward until the first one has come there too.
            if phase == "signalled" and self.global_step == 8 and self.global_rank == 1:
                loss.register_hook(lambda _: pathlib.Path("in backward").touch())

    kind, phase = sys.argv[1:]
    lightning.Trainer(
        max_epochs=3, devices=2, strategy="ddp_fork", enable_checkpointing=False, **{QUIET}
    ).fit(Model(), ckpt_path="saved.ckpt" if phase == "resumed" else None)
"""
pytestmark = [pytest.mark.patches, pytest.mark.timeout(240)]


def save_from_a_handler(folder, kind):
    """Once the file is there, the job is killed, because Lightning then waits at a barrier."""
    command = [*script(folder, JOB), kind]
    with started([*command, "signalled"], cwd=folder) as job:
        path = folder / "saved.ckpt"
        eventually(lambda: zipfile.is_zipfile(path) or job.poll() is not None, 90)
        assert zipfile.is_zipfile(path)
    return command


def batches(folder, phase, rank):
    return list(map(json.loads, (folder / f"{phase}-{rank}.jsonl").read_text().splitlines()))


def test_a_rank_with_its_own_stream_refuses_a_checkpoint_that_lacks_its_place(tmp_path):
    command = save_from_a_handler(tmp_path, "stream")
    error = run([*command, "resumed"], code=1, cwd=tmp_path).stderr
    assert "from rank 0 of 2, and rank 1 of 2 cannot go on from it" in error
    assert not (tmp_path / "resumed-1.jsonl").exists()


def test_a_distributed_sampler_goes_on_from_the_first_ranks_place(tmp_path):
    command = save_from_a_handler(tmp_path, "map")
    run([*command, "resumed"], cwd=tmp_path)
    for rank in range(2):
        sampler, whole = DistributedSampler(range(24), 2, rank), []
        for epoch in range(3):
            sampler.set_epoch(epoch)
            whole += BatchSampler(sampler, 2, drop_last=False)
        assert batches(tmp_path, "signalled", rank) == whole[:9]
        assert batches(tmp_path, "resumed", rank) == whole[8:]
