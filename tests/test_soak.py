import sys
from pathlib import Path

import pytest

from support.processes import run


@pytest.mark.long
def test_a_short_soak(transport):
    command = [sys.executable, Path(__file__).with_name("soak.py"), 30_000]
    assert "no wrong byte" in run(command).stdout
