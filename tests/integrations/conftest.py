import os

import pytest

import shmloader

os.environ.update(TF_CPP_MIN_LOG_LEVEL="2", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture
def installed():
    """Calls install() when the test asks, and undoes it afterwards."""
    yield shmloader.install
    shmloader.uninstall()
