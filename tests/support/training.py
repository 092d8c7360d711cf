"""A small regression problem with random augmentation, for every framework."""

import torch
from torch.utils.data._utils import signal_handling

import shmloader
from support.compare import seed_everything
from support.datasets import Computed
from support.proof import carried_by_our_pool

# Large enough that a batch of four travels in a span of its own.
WIDTH = 4096


def example(index):
    features = torch.linspace(0, index / 24, WIDTH) + torch.rand(WIDTH) / 10
    return features / 64, torch.tensor([index / 24])


def regression():
    return Computed(24, example)


def leave_out_stocks_sigchld_handler():
    """On some Pythons, stock's workers exit with code 1 if a thread of TensorFlow's forked them.

    Its handler then raises if it happens to run in time. Ours has none.
    """
    signal_handling._SIGCHLD_handler_set = True


def ours_and_stock(train):
    """Calls `train` with each loader class and the same seed, and proves which pool ran."""
    seed_everything(0)
    stock = train(torch.utils.data.DataLoader)
    seed_everything(0)
    with carried_by_our_pool():
        return train(shmloader.DataLoader), stock


def fit(model, batches):
    """The loss at each step."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for features, targets in batches:
        loss = torch.nn.functional.mse_loss(model(features), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
