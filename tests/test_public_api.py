"""What programs and pickles that were written for an earlier release rely on."""

import base64
import inspect
import json
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

import shmloader
from support.compare import assert_same

SAVED = json.loads((Path(__file__).with_name("fixtures") / "pickles-1.json").read_text())

OPTIONS = "initial_ring_bytes=None, batch_seed=None, batch_param_fn=None, max_worker_restarts=0"
OPTIONS += ", fetch_concurrency=None, max_bad_samples=0, prefetch_next_epoch=False, device=None"
STOCKS = (
    "dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0, "
    "collate_fn=None, pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None, "
    "multiprocessing_context=None, generator=None, *, prefetch_factor=None, "
    "persistent_workers=False, pin_memory_device='', in_order=True"
)
SIGNATURES = {
    "CachedDataset": (
        "(dataset, max_bytes, transform=None, *, freeze=False, directory=None, version=None)"
    ),
    "DataLoader": f"({STOCKS}, {OPTIONS}, **newer_torch_arguments)",
    "DataLoader.close": "(self)",
    "DataLoader.set_epoch": "(self, epoch)",
    "DataLoader.stats": "(self)",
    "SharedList": "(items=())",
    "StatefulDataLoader": f"({STOCKS}, snapshot_every_n_steps=1, {OPTIONS}, "
    "**newer_torch_arguments)",
    "StatefulDataLoader.load_state_dict": "(self, state_dict)",
    "StatefulDataLoader.set_epoch": "(self, epoch)",
    "StatefulDataLoader.state_dict": "(self)",
    "check": "(loader, batches=32)",
    "fuse": "(transform)",
    "get_batch_info": "()",
    "install": "(**options)",
    "numpy_collate": "(samples)",
    "stats": "(loader)",
    "to_tf_dataset": "(loader, output_signature=None)",
    "uninstall": "()",
}


def signature_of(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_every_public_signature():
    found = {}
    for name in shmloader.__all__:
        value = getattr(shmloader, name)
        if value is not shmloader.WorkerDiedError:
            found[name] = signature_of(value)
        for member, method in vars(value).items() if isinstance(value, type) else ():
            is_torchs = hasattr(torch.utils.data.DataLoader, member)
            if inspect.isfunction(method) and not member.startswith("_") and not is_torchs:
                found[f"{name}.{member}"] = signature_of(method)
    assert found == SIGNATURES


@pytest.mark.parametrize("name", shmloader.__all__)
def test_the_source_of_a_public_name_can_be_read(name):
    assert re.match(rf"(class|def) {name}\b", inspect.getsource(getattr(shmloader, name)))


def saved(name):
    return pickle.loads(base64.b64decode(SAVED["pickles"][name]))


@pytest.mark.parametrize("pickled_again", [False, True])
@pytest.mark.parametrize("name", SAVED["next epoch"])
def test_a_saved_loader_goes_on_as_it_would_have(name, pickled_again):
    loader = pickle.loads(pickle.dumps(saved(name))) if pickled_again else saved(name)
    assert type(loader) is getattr(shmloader, name.split()[0])
    with loader:
        assert [batch[1].tolist() for batch in loader] == SAVED["next epoch"][name]


def test_a_saved_shared_list(monkeypatch):
    assert_same(list(saved("SharedList")), ["a", {"b": 2}, torch.arange(3)])
    monkeypatch.setattr(sys.modules["__main__"], "Row", row := type("Row", (), {}), raising=False)
    assert [type(item) for item in saved("SharedList of a script class")] == [row]
