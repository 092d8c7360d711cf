"""Each way of installing works from outside the checkout."""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]


def call(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def checkout(tmp_path):
    unbuilt = shutil.ignore_patterns(".*", "*.so", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=unbuilt)


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment that already has our torch."""
    call(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for folder in map(Path, site.getsitepackages()):
        for entry in folder.iterdir() if folder.exists() else ():
            if (
                not entry.name.startswith(("pip", "setuptools"))
                and not (packages / entry.name).exists()
            ):
                (packages / entry.name).symlink_to(entry)

    def install_and_try(target):
        log = call(python, "-m", "pip", "install", "--verbose", "--no-cache-dir", target)
        assert "Collecting torch" not in log
        assert "self-test          passed" in call(python, "-m", "shmloader", "doctor", cwd="/")
        assert (packages / "shmloader" / "py.typed").exists()

    return install_and_try


def test_from_a_git_url_without_a_second_torch(checkout, install):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *words, cwd=checkout)
    install(f"git+file://{checkout}")


def test_the_sdist_builds_the_one_wheel(checkout, install):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    assert "-cp310-abi3-" in wheel.name
    assert "shmloader/_C.abi3.so" in zipfile.ZipFile(wheel).namelist()
    install(wheel)
