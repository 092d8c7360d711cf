import os

import pytest
from torch.utils.data._utils import signal_handling

import shmloader

os.environ.update(TF_CPP_MIN_LOG_LEVEL="2", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# On some Pythons, stock's workers exit with code 1 if a thread of TensorFlow's forked them, and its
# SIGCHLD handler raises if it happens to run in time. This leaves the handler out. Ours has none.
signal_handling._SIGCHLD_handler_set = True


@pytest.fixture
def installed():
    """Calls install() when the test asks, and undoes it afterwards."""
    yield shmloader.install
    shmloader.uninstall()
