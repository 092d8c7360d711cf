"""A state passes through torch's ways to store it, and runs no more code than they allow."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint

from shmloader import StatefulDataLoader
from support.compare import assert_same, seed_everything
from support.datasets import Computed
from support.samplers import InPlace, order_for

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


class Growing:
    """Its state gains keys, and its list and its tensor get longer."""

    def __init__(self):
        self.given = []

    def __iter__(self):
        while True:
            epoch, place = divmod(len(self.given), 16)
            self.given.append(order_for(epoch)[place])
            yield self.given[-1]
            if place == 15:
                return

    def state_dict(self):
        names = {f"step {number}": None for number in range(len(self.given))}
        return {"given": torch.tensor(self.given), "list": list(self.given), **names}

    def load_state_dict(self, state):
        self.given = list(state["list"])
        assert state["given"].tolist() == self.given


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "a journal": lambda: {"sampler": InPlace()},
    "a state that changes shape": lambda: {"sampler": Growing()},
}


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_background_saves_may_reuse_their_staging(tmp_path, order, workers):
    def make(seed):
        seed_everything(seed)
        return StatefulDataLoader(range(16), 6, num_workers=workers, **order())

    def save_and_load():
        checkpoint.async_save({"loader": loader}, storage_writer=writer).result()
        checkpoint.load({"loader": (resumed := make(1))}, checkpoint_id=tmp_path)
        return resumed

    unbroken = make(0)
    whole = [list(unbroken) for _ in range(3)]
    writer = checkpoint.FileSystemWriter(tmp_path, cache_staged_state_dict=True)
    loader = make(0)
    for epoch in range(2):
        for done, _ in enumerate(loader, 1):
            resumed = save_and_load()
            assert_same([list(resumed), list(resumed)], [whole[epoch][done:], whole[epoch + 1]])
        assert_same(list(save_and_load()), whole[epoch + 1])


class Own:
    opened = 0

    def __init__(self, number):
        self.number = number

    def __int__(self):
        return self.number

    def __setstate__(self, state):
        Own.opened += 1
        vars(self).update(state)


class Counts:
    """Its indices and its state are of the given forms."""

    def __init__(self, index_form, state_form):
        self.index_form, self.state_form, self.place = index_form, state_form, 0

    def __iter__(self):
        while self.place < 12:
            self.place += 1
            yield self.index_form(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": self.state_form(self.place)}

    def load_state_dict(self, state):
        assert type(state["place"]) is type(self.state_form(0))
        self.place = int(state["place"])


def saved_and_new(*forms):
    """With a worker, the state has indices that were drawn and not yet delivered."""
    loader, new = (
        StatefulDataLoader(Computed(12, int), 2, sampler=Counts(*forms), num_workers=1)
        for _ in range(2)
    )
    next(iter(loader))
    return loader.state_dict(), new


def stored(state, weights_only):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("form", [np.int64, np.uint8, np.array, torch.tensor])
def test_arrays_and_tensors_load_with_weights_only(form):
    state, loader = saved_and_new(form, form)
    loader.load_state_dict(stored(state, weights_only=True))
    assert torch.cat(list(loader)).tolist() == [*range(2, 12)]


own_class = pytest.mark.parametrize("forms", [(Own, int), (int, Own)], ids=["indices", "state"])


@own_class
def test_the_users_own_class_needs_weights_only_to_be_off(forms):
    state, loader = saved_and_new(*forms)
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        stored(state, weights_only=True)
    loader.load_state_dict(stored(state, weights_only=False))
    assert torch.cat(list(loader)).tolist() == [*range(2, 12)]


@own_class
def test_plain_text_that_names_another_class_is_not_unpickled(forms):
    state, loader = saved_and_new(*forms)
    as_text = stored(json.loads(json.dumps(state)), weights_only=True)
    untouched, opened = loader.state_dict(), Own.opened
    with pytest.raises(ValueError, match=r"holds a \S*Own, but was stored as plain text"):
        loader.load_state_dict(as_text)
    assert Own.opened == opened
    assert loader.state_dict() == untouched
