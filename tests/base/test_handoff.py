"""The two routes between torch and the extension. `make test-long` runs more tests on DLPack."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from support.processes import run, script

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.mark.skipif(torch.__version__ < "2.11", reason="it has no stable ABI")
@pytest.mark.skipif(not CSRC.exists(), reason="it needs the C++ sources")
def test_our_declarations_are_torchs():
    source = """
        #include <torch/csrc/stable/c/shim.h>
        #include <type_traits>
        #include "torch/c_api.h"
        #define SAME(name, ...) static_assert(std::is_same_v<decltype(::name), __VA_ARGS__>, #name);
        SHMLOADER_IN_EVERY_TORCH(SAME)
        SHMLOADER_IN_STABLE_ABI(SAME)
    """
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-fsyntax-only", "-xc++"]
    command += ["-DTORCH_TARGET_VERSION=0x020B000000000000", "-iquote", CSRC, "-"]
    command += ["-isystem", Path(torch.__file__).with_name("include")]
    subprocess.run(command, input=source, text=True, check=True, timeout=100)


def test_dlpack_carries_every_dtype_in_place(tmp_path):
    source = """
        dtypes = {value for value in vars(torch).values() if type(value) is torch.dtype}
        dtypes = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
        data = torch.arange(1 << 16).remainder(2).to(torch.uint8)
        dataset = Computed(len(dtypes), lambda index: data.clone().view(dtypes[index]))
        for dtype, got in zip(dtypes, DataLoader(dataset, None, num_workers=1), strict=True):
            assert got.dtype == dtype and torch.equal(got.view(torch.uint8), data), dtype
            assert is_in_ring(region_of(got.data_ptr())), dtype
        print(shmloader._base.HANDOFF)
    """
    assert run(script(tmp_path, source), SHMLOADER_HANDOFF="dlpack").stdout == "DLPack\n"
