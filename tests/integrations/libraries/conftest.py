import os

import pytest

import shmloader
from shmloader._base import MAY_PATCH
from support.training import leave_out_stocks_sigchld_handler

os.environ.update(TF_CPP_MIN_LOG_LEVEL="2", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["USE_TF"] = "0"  # Transformers 4 refuses to run beside Keras 3 otherwise.
leave_out_stocks_sigchld_handler()


@pytest.fixture
def installed():
    """Calls install() when the test asks, and undoes it afterwards."""
    if not MAY_PATCH:
        pytest.skip("SHMLOADER_PATCH=0")
    yield shmloader.install
    shmloader.uninstall()
