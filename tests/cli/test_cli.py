import os
import sys

import pytest
import torch

import shmloader
from support.processes import environment, run

CLI = [sys.executable, "-m", "shmloader"]
TRAIN = """\
import os, subprocess, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from support.datasets import Computed
from support.proof import in_our_worker

def train(rank=None):
    print(*torch.utils.data.DataLoader(Computed(2, in_our_worker), None, num_workers=1))

if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, torch.get_num_threads())
    print(sys.modules["__main__"].train is train)
    if "--again" in sys.argv:
        sys.exit(subprocess.call([sys.executable, __file__]))
    torch.multiprocessing.spawn(train) if "--spawn" in sys.argv else train()
    sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(TRAIN)
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        ["project/train.py", "--stats", "-m", "--", "-h", "a b"],
        ["-m", "project.train", "--lr", "1"],
        ["project/train.py", "--spawn"],
        ["project/train.py", "--again"],
    ],
)
@pytest.mark.long
@pytest.mark.patches
def test_run_changes_only_the_pool(folder, words):
    plain = run([sys.executable, *words], code=7, cwd=folder)
    ours = run([*CLI, "run", *words], code=7, cwd=folder)
    assert plain.stdout.endswith("True\nFalse False\n")
    assert (ours.stdout, ours.stderr) == (plain.stdout.replace("False", "True"), "")


@pytest.mark.patches
@pytest.mark.long
def test_run_with_stats_prints_each_loaders_table(folder):
    stderr = run([*CLI, "run", "--stats", "project/train.py"], code=7, cwd=folder).stderr
    assert "DataLoader of Computed\nEpoch 0: 2 batches" in stderr
    assert stderr.count("Verdict:") == 1


@pytest.mark.long
@pytest.mark.patches
def test_run_keeps_interpreter_options_and_the_environments_sitecustomize(folder):
    (folder / "sitecustomize.py").write_text("MARK = 'mine'")
    source = "import shmloader, sitecustomize, sys; print(sitecustomize.MARK, sys.flags.optimize)"
    (folder / "show.py").write_text(source)
    path = f"{folder}:{environment()['PYTHONPATH']}"
    command = [sys.executable, "-Om", "shmloader", "run", "show.py"]
    assert run(command, cwd=folder, PYTHONPATH=path).stdout == "mine 1\n"


@pytest.mark.long
@pytest.mark.patches
def test_run_sets_options_in_child_processes_too(folder):
    (folder / "skip.py").write_text(
        "import torch\n"
        "def train(_): print(*torch.utils.data.DataLoader([1, None, 3], None))\n"
        "if __name__ == '__main__': train(0), torch.multiprocessing.spawn(train)\n"
    )
    settings = ["--set", "max_bad_samples=1", "--set=device=cpu"]
    assert run([*CLI, "run", *settings, "skip.py", "--set", "x"], cwd=folder).stdout == "1 3\n" * 2


@pytest.mark.long
@pytest.mark.patches
@pytest.mark.parametrize(
    ("setting", "message"),
    [("speed=9", "'speed' is not one of"), ("fetch_concurrency=many", "fetch_concurrency must")],
)
def test_run_refuses_a_bad_setting_before_the_script_starts(folder, setting, message):
    done = run([*CLI, "run", "--set", setting, "project/train.py"], code=2, cwd=folder)
    assert (done.stdout, message in done.stderr) == ("", True)


@pytest.mark.long
def test_run_names_a_missing_script():
    assert "no file 'nowhere.py'" in run([*CLI, "run", "nowhere.py"], code=2).stderr


@pytest.mark.long
def test_doctor_reports_the_limits_and_passes(transport):
    lines = run([*CLI, "doctor"]).stdout.splitlines()
    facts = {line[:18].strip(): line[19:] for line in lines}
    assert (facts["transport"], facts["self-test"]) == (transport, "passed")
    has_stable_abi = torch.__version__ >= "2.11" and "SHMLOADER_HANDOFF" not in os.environ
    assert facts["hand-off"] == ("stable ABI" if has_stable_abi else "DLPack")
    assert {"torch", "descriptors", "/dev/shm", "mappings", "cgroup memory"} <= set(facts)
    assert not any(value.startswith("unknown") for value in facts.values())


@pytest.mark.long
def test_doctor_names_the_version_and_the_hand_off():
    report = run([*CLI, "doctor"], SHMLOADER_HANDOFF="dlpack").stdout
    assert f"shmloader          {shmloader.__version__}\n" in report
    assert "hand-off           DLPack\n" in report


@pytest.mark.long
def test_doctor_fails_where_the_pool_cannot_run():
    command = ["sh", "-c", 'ulimit -f 16 && exec "$0" "$@"', *CLI, "doctor"]
    assert "FAILED" in run(command, code=1).stdout
