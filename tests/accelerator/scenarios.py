"""The loader on the test accelerator. Usage: scenarios.py [OLD NEW SCENARIO]

OLD is a piece of devices.py, and NEW replaces it. It prints the name of each scenario that fails.
"""

import itertools
import multiprocessing
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch

from shmloader import DataLoader
from shmloader._loader import devices
from support import accelerator
from support.compare import assert_same
from support.datasets import Computed, filled, identity, is_filled
from support.processes import eventually

slow = accelerator.load()
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)


def loader(count, workers, **options):
    return DataLoader(Computed(2 * count, filled), 2, num_workers=workers, device="slow", **options)


class Marked(torch.Tensor):
    pass


class PinsItself:
    was_pinned = False

    def __init__(self, rows):
        self.data = torch.stack(rows)

    def pin_memory(self):
        self.data, self.was_pinned = self.data.pin_memory(), True
        return self

    def to(self, device):
        self.data = self.data.to(device, copy=False)
        return self


def require_filled(reads, count):
    torch.accelerator.synchronize()
    assert [is_filled(read, number) for number, read in enumerate(reads)] == [True] * count


@scenario
def a_step_waits_for_its_copy():
    slow.set_copy_seconds(0.02)
    for workers in (0, 2):
        require_filled([slow.read(batch) for batch in loader(5, workers)], 5)


@scenario
def a_batch_is_not_reused_while_a_step_may_read_it():
    for workers in (0, 2):
        slow.hold(stream := torch.accelerator.current_stream())
        reads = [slow.read(batch) for batch in loader(3, workers)]
        devices._side_stream(stream.device).synchronize()
        slow.release(stream)
        require_filled(reads, 3)


@scenario
def an_objects_own_to_may_compute_with_what_it_copied():
    class Doubles:
        def __init__(self, samples):
            self.data = torch.stack(samples) / 2

        def to(self, device):
            self.data = self.data.to(device=device) * 2
            return self

    slow.set_copy_seconds(0.02)
    require_filled([slow.read(each.data) for each in loader(3, 0, collate_fn=Doubles)], 3)


@scenario
def a_subclass_and_an_object_that_pins_itself_are_copied_from_pinned_memory():
    before = slow.async_copies()
    loaded = loader(3, 1, collate_fn=lambda rows: (Marked(torch.stack(rows)), PinsItself(rows)))
    batches = list(loaded)
    assert all(type(marked) is Marked and own.was_pinned for marked, own in batches)
    assert slow.async_copies() - before == 6
    require_filled([slow.read(own.data) for _, own in batches], 3)


@scenario
def the_datasets_pinned_buffer_may_be_written_again():
    buffer = torch.empty(2, 8, pin_memory=True)
    dataset = Computed(4, lambda number: buffer.copy_(torch.arange(2)[:, None] + 2 * number))
    slow.set_copy_seconds(0.02)
    batches = DataLoader(dataset, None, collate_fn=identity, device="slow")
    require_filled([slow.read(batch) for batch in batches], 4)


@scenario
def two_batches_are_copied_during_a_step_and_no_more():
    before, pinned = slow.copies(), slow.async_copies()
    batches = iter(source := loader(20, 2, prefetch_factor=4))
    receiver = batches._life.dispatcher.ledger.answers
    assert eventually(lambda: len(receiver._answers) == 8)
    slow.hold(stream := torch.accelerator.current_stream())  # A step that lasts.
    finished = len(slow.timeline())
    first = next(batches)
    assert eventually(lambda: len(slow.timeline()) == finished + 3)
    assert all(span.stream != stream.stream_id for span in slow.timeline()[finished:])
    slow.release(stream)
    for number, _ in enumerate(batches, 2):
        assert slow.copies() - before <= number + 2
    assert slow.async_copies() - pinned == slow.copies() - before == 20
    require_filled([slow.read(first)], 1)
    assert source.stats().held_bytes == 0


@scenario
def the_loop_may_run_on_any_stream_and_in_any_mode():
    slow.set_copy_seconds(0.01)
    batches, reads = iter(loader(8, 2)), []
    for number in range(8):
        with torch.Stream("slow"), torch.inference_mode(number == 3):
            reads.append(slow.read(batch := next(batches)))
        assert not batch.is_inference()
    require_filled(reads, 8)


@scenario
def the_loop_gets_only_four_steps_ahead_of_the_device():
    def train(source, taken):
        for _ in range(12 // len(source)):
            taken.extend(map(slow.read, source))

    for length in (12, 1):
        taken, stream = [], torch.accelerator.current_stream()
        slow.hold(stream)
        loop = threading.Thread(target=train, args=(loader(length, 0), taken))
        loop.start()
        has_begun = eventually(lambda taken=taken: len(taken) >= 4)
        loop.join(0.3)
        ahead = len(taken)
        slow.release(stream)
        loop.join(60)
        assert (has_begun, ahead, len(taken)) == (True, 4, 12)
        require_filled(taken[-length:], length)


@scenario
def waiting_for_the_device_is_not_blamed_on_the_loader():
    for workers in (0, 1):
        batches = iter(source := loader(5, workers))
        slow.hold(stream := torch.accelerator.current_stream())
        reads = [slow.read(next(batches)) for _ in range(4)]
        waited_s = source.stats().wait_s
        threading.Timer(0.6, slow.release, [stream]).start()
        require_filled([*reads, slow.read(next(batches))], 5)
        assert source.stats().wait_s - waited_s < 0.3


@scenario
def ctrl_c_while_it_waits_for_the_device_loses_no_batch():
    def interrupt(stream):
        signal.raise_signal(signal.SIGINT)
        slow.release(stream)

    for workers in (0, 1):
        batches = iter(loader(8, workers))
        slow.hold(stream := torch.accelerator.current_stream())
        reads = [slow.read(next(batches)) for _ in range(4)]
        try:
            (timer := threading.Timer(0.1, interrupt, [stream])).start()
            next(batches)
            timer.join()
        except KeyboardInterrupt:
            reads += map(slow.read, batches)
        require_filled(reads, 8)


@scenario
def a_class_that_pinning_would_drop_is_kept():
    class Boxes(torch.Tensor):
        """As those of torchvision 0.21."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result.as_subclass(torch.Tensor) if func is torch.Tensor.pin_memory else result

    (batch,) = loader(1, 0, collate_fn=lambda rows: Boxes(torch.stack(rows)))
    assert type(batch) is Boxes
    assert is_filled(batch.cpu().as_subclass(torch.Tensor), 0)


@scenario
def no_event_switches_to_the_current_device_from_another():
    before = slow.switches_for_events()
    for workers in (0, 1):
        with DataLoader(Computed(40, filled), 2, num_workers=workers, device="slow:1") as source:
            assert len(list(itertools.islice(source, 9))) == 9
    del source
    assert slow.switches_for_events() == before


@scenario
def without_a_side_stream_copies_are_plain():
    for workers in (0, 1):
        source, before = loader(3, workers), slow.async_copies()
        source._may_use_side_stream = False
        require_filled([slow.read(batch) for batch in source], 3)
        assert slow.async_copies() == before


@scenario
def another_device_than_the_current_one():
    (batch,) = DataLoader(Computed(2, filled), 2, num_workers=1, device="slow:1")
    assert (batch.device.index, torch.accelerator.current_device_index()) == (1, 0)
    assert is_filled(batch.cpu(), 0)
    try:
        DataLoader(range(1), device="slow:2")
    except ValueError as error:
        assert "has 2 of that kind" in str(error)
    else:
        raise AssertionError


@scenario
def with_the_other_options_and_nothing_is_left_on_the_device():
    before = slow.live_bytes()
    options = {"prefetch_next_epoch": True, "pin_memory": True, "batch_seed": 0}
    with loader(9, "auto", persistent_workers=True, **options) as source:
        for limit in (9, 3, 9):
            require_filled([slow.read(each) for each in itertools.islice(source, limit)], limit)
    assert slow.live_bytes() == before


@scenario
def pin_memory_pins_as_stock_does():
    for workers in (0, 2):
        dataset = Computed(8, lambda index: {"a": (filled(index), index)})
        ours, stock = (
            list(cls(dataset, 2, num_workers=workers, pin_memory=True))
            for cls in (DataLoader, torch.utils.data.DataLoader)
        )
        assert_same(ours, stock)
        assert all(leaf.is_pinned() for batch in ours for leaf in batch["a"])


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    if sys.argv[1:]:
        source, (old, new, name) = Path(devices.__file__).read_text(), sys.argv[1:]
        assert source.count(old) == 1
        exec(source.replace(old, new), vars(devices))
        SCENARIOS = [each for each in SCENARIOS if each.__name__ == name]
    for each in SCENARIOS:
        slow.set_copy_seconds(0)
        try:
            each()
        except AssertionError:
            traceback.print_exc()
            print(each.__name__)
