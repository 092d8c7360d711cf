"""Samplers of 16 samples that carry something from one epoch to the next."""

import itertools
import random

import torch


class OfSixteen:
    def __len__(self):
        return 16


def order_for(seed):
    return random.Random(seed).sample(range(16), 16)


class InPlace(OfSixteen):
    def __init__(self):
        self.indices = list(range(16))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Counter(OfSixteen):
    count = 0

    def __iter__(self):
        self.count += 1
        yield from order_for(self.count)


class Pool:
    """It is empty again after two epochs."""

    def __init__(self):
        self.pool = []

    def __iter__(self):
        self.pool = self.pool or random.sample(range(16), 16)
        return iter([self.pool.pop() for _ in range(8)])


class LongList:
    def __init__(self):
        self.left = list(range(16)) * 9

    def __iter__(self):
        return iter([self.left.pop() for _ in range(7)])


class Cycling:
    def __init__(self):
        self.indices = itertools.cycle(range(16))

    def __iter__(self):
        return itertools.islice(self.indices, 7)


class Unseen:
    def __init__(self):
        self.seen = set()

    def __iter__(self):
        new = [index for index in range(16) if index not in self.seen][:5]
        self.seen.update(new)
        return iter(new)


class BackAndForth(OfSixteen):
    is_back = False

    def __iter__(self):
        self.is_back = not self.is_back
        return iter(sorted(range(16), reverse=self.is_back))


class CountsAtItsEnd(OfSixteen):
    epoch = 0

    def __iter__(self):
        yield from order_for(self.epoch)
        self.epoch += 1


class SavesItsCount:
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class SavedCounter(SavesItsCount, Counter):
    pass


class IsTold(OfSixteen):
    """Its epoch has a name of its own, and it keeps a log."""

    def __init__(self):
        self.count, self.log = 0, []

    def set_epoch(self, epoch):
        self.count = epoch
        self.log.append(epoch)

    def __iter__(self):
        return iter(order_for(self.count))


class IsToldAndSaved(SavesItsCount, IsTold):
    pass


class Prepared(OfSixteen):
    def __init__(self):
        self.indices = list(range(16))

    def set_epoch(self, epoch):
        self.indices[:] = order_for(epoch + 1)

    def __iter__(self):
        return iter(self.indices)


class FoldsItsEpoch(OfSixteen):
    """No attribute holds the epoch itself."""

    seed = 7

    def set_epoch(self, epoch):
        self.seed = 1000 * epoch + 7

    def __iter__(self):
        return iter(order_for(self.seed))


class Reseeded(OfSixteen):
    def __init__(self):
        self.generator = random.Random(0)

    def set_epoch(self, epoch):
        self.generator.seed(epoch)

    def __iter__(self):
        return iter(self.generator.sample(range(16), 16))


def with_own_generator():
    return torch.utils.data.RandomSampler(range(16), generator=torch.Generator().manual_seed(0))


REPEATABLE = [
    InPlace,
    Counter,
    CountsAtItsEnd,
    SavedCounter,
    IsTold,
    IsToldAndSaved,
    Prepared,
    Reseeded,
    with_own_generator,
]


class ShufflesOnWhenTold(Prepared):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.indices)


class DrawsWhenTold(Prepared):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch, self.indices = epoch, random.sample(range(16), 16)


class ShufflesOnInANewEpoch(Prepared):
    epoch = None

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            random.Random(epoch).shuffle(self.indices)
        self.epoch = epoch


VARYING_BY_CALL = [ShufflesOnWhenTold, DrawsWhenTold, ShufflesOnInANewEpoch]


class ShufflesOnAndSaves(Prepared):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.indices)

    def state_dict(self):
        return {"indices": list(self.indices)}

    def load_state_dict(self, state):
        self.indices = state["indices"]
