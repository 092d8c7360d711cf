import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_recent_torch():
    if torch.__version__ < "2.10":
        pytest.skip(
            "the test accelerator is written for the C++ interfaces of torch 2.10 and later"
        )
