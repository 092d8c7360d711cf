"""Each way of installing works from outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import shmloader

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]


def call(*command, cwd=None, code=0):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    unbuilt = shutil.ignore_patterns(".*", "*.so", "__pycache__", "build", "dist")
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "checkout", ignore=unbuilt)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(checkout, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture
def python(tmp_path):
    """Of a new environment that already has our torch."""
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # uv reads only the environment's own records. Through links, an installer could write to ours.
    ours = Path(torch.__file__).parents[1]
    (packages / "ours.pth").write_text(f"{ours}\n")
    for record in ours.glob("*.dist-info"):
        if not record.name.startswith("shmloader"):
            shutil.copytree(record, packages / record.name)
    return tmp_path / "env" / "bin" / "python"


@pytest.mark.parametrize(
    ("installer", "source"),
    [
        ("pip", "wheel"),
        pytest.param("pip", "sdist", marks=pytest.mark.release),
        pytest.param("pip", "git", marks=pytest.mark.release),
        pytest.param("uv", "wheel", marks=pytest.mark.release),
        pytest.param("uv", "sdist", marks=pytest.mark.release),
        pytest.param("uv", "git", marks=pytest.mark.release),
    ],
)
def test_installing_leaves_torch_alone(checkout, built, python, installer, source, monkeypatch):
    # A wheel needs no compiler, and the others need not be fast.
    monkeypatch.setenv(*(("CXX", "false") if source == "wheel" else ("CXXFLAGS", "-O0")))
    command = {
        "pip": [python, "-m", "pip", "install", "--no-cache-dir"],
        "uv": [sys.executable, "-m", "uv", "pip", "install", "--no-cache", "--python", python],
    }[installer]
    log = call(*command, "--verbose", built.get(source, f"git+file://{checkout}"), cwd="/")
    assert not re.search(
        r"(Collecting|Downloading|Uninstalling|\+) torch\b|torch-[\d.]+\S*whl", log
    )
    report = call(python, "-m", "shmloader", "doctor", cwd="/")
    assert "self-test          passed" in report
    assert f"torch              {torch.__version__}\n" in report


def test_the_wheels_tags_are_true(built):
    wheel = built["wheel"]
    assert wheel.name.startswith(f"shmloader-{shmloader.__version__}-cp310-abi3-")
    assert {"shmloader/_C.abi3.so", "shmloader/py.typed"} <= {*zipfile.ZipFile(wheel).namelist()}
    call(sys.executable, "-m", "abi3audit", "--strict", wheel)


USERS_SCRIPT = """\
import torch
from shmloader import DataLoader, StatefulDataLoader, __version__, stats

data = torch.utils.data.TensorDataset(torch.rand(8))
plain: torch.utils.data.DataLoader[tuple[torch.Tensor, ...]] = DataLoader(data, num_workers="auto")
resumable = StatefulDataLoader(data, 2, True, prefetch_factor=2, snapshot_every_n_steps=None)
resumable.load_state_dict(resumable.state_dict())
stats(plain).save_trace(stats(resumable).verdict + __version__)
DataLoader(data, num_workers="many")  # Wrong.
StatefulDataLoader(data, batch_size="2")  # Wrong.
StatefulDataLoader(data, persistent_workers=2.5)  # Wrong.
stats(plain).batches.upper()  # Wrong.
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_sees_both_signatures(built, python, checker, tmp_path):
    call(python, "-m", "pip", "install", "--no-deps", built["wheel"])
    (tmp_path / "train.py").write_text(USERS_SCRIPT)
    option = {"mypy": "--python-executable", "pyright": "--pythonpath"}[checker]
    out = call(sys.executable, "-m", checker, option, python, "train.py", cwd=tmp_path, code=1)
    wrong = {n for n, line in enumerate(USERS_SCRIPT.splitlines(), 1) if line.endswith("Wrong.")}
    assert {int(number) for number in re.findall(r"train\.py:(\d+).* error", out)} == wrong, out
