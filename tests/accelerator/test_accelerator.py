"""The test accelerator must punish the mistakes that CUDA can, or tests on it prove nothing."""

import textwrap

import pytest

from support import accelerator
from support.processes import run, script

pytestmark = pytest.mark.long
SETUP = """
from support import accelerator
slow = accelerator.load()
main, side = torch.accelerator.current_stream(), torch.Stream("slow")
def pinned(value):
    return torch.full((64,), value, dtype=torch.uint8).pin_memory()
def values(tensor):
    return set(tensor.tolist())
"""


@pytest.fixture
def child(tmp_path):
    accelerator.build()

    def output(source):
        result = run(script(tmp_path, SETUP + textwrap.dedent(source)), timeout=60)
        return result.stdout.strip()

    return output


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, accelerator.POISON)])
def test_a_read_is_right_only_after_a_wait_for_the_copy(child, waits, seen):
    assert child(f"""
        slow.hold(side)
        with side:
            batch = pinned(1).to("slow", non_blocking=True)
        if {waits}:
            main.wait_event(side.record_event())
        result = slow.read(batch)
        # Gives the read every chance to overtake the copy.
        eventually(main.query, seconds=0.2 if {waits} else 30)
        slow.release(side)
        torch.accelerator.synchronize()
        print(values(result))
    """) == str({seen})


@pytest.mark.parametrize(("records", "seen"), [(True, 1), (False, 2)])
def test_the_next_copy_overwrites_a_freed_batch_without_record_stream(child, records, seen):
    assert child(f"""
        with side:
            batch = pinned(1).to("slow", non_blocking=True)
        main.wait_stream(side)
        if {records}:
            batch.record_stream(main)
        address = batch.data_ptr()
        slow.hold(main)
        result = slow.read(batch)
        del batch
        with side:
            following = pinned(2).to("slow", non_blocking=True)
        side.synchronize()
        slow.release(main)
        main.synchronize()
        with side:
            assert address in (following.data_ptr(), torch.empty_like(following).data_ptr())
        print(values(result))
    """) == str({seen})


def test_pinned_memory_is_read_late_and_is_not_reused_early(child):
    child("""
        slow.hold(main)
        source = pinned(1)
        address = source.data_ptr()
        batch = source[8:].to("slow", non_blocking=True)
        source.fill_(2)
        del source
        other = pinned(3)
        assert other.data_ptr() != address
        assert (slow.copies(), slow.async_copies(), slow.live_bytes()) == (1, 1, 56)
        slow.release(main)
        assert values(batch.cpu()) == {2}
        again = torch.empty_like(other, pin_memory=True)
        assert again.is_pinned() and again.data_ptr() == address
        assert values(again) == {slow.POISON}

        slow.set_copy_seconds(0.02)
        slow.busy(0.02)
        torch.ones(3).to("slow", non_blocking=True)
        assert main.query() and (slow.copies(), slow.async_copies()) == (2, 1)
        _, kernel, copy = slow.timeline()
        assert (kernel[:2], copy[:2]) == (("kernel", main.stream_id), ("copy", main.stream_id))
        assert kernel.start < kernel.end <= copy.start < copy.end <= time.monotonic()
    """)


def test_tensors_work_as_on_the_cpu_while_another_stream_is_held(child):
    child("""
        slow.hold(side)
        base = torch.arange(24).reshape(2, 3, 4)
        for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64):
            full = base.to(dtype).pin_memory()
            for host in (full, full.permute(2, 0, 1), full[:, 1:, ::2], full[0, 0, 1], full[:0]):
                there = host.to("slow:1", non_blocking=True)
                assert there.device == torch.device("slow:1")
                assert there.stride() == host.clone().stride()
                assert torch.equal(there.clone().to("slow:0").reshape(-1).cpu(), host.reshape(-1))
        there = base.to("slow", torch.float64)
        before = slow.copies()
        assert (there[1, :, 1:].float() * 2 + 1).sum().item() == (base[1, :, 1:] * 2 + 1).sum()
        assert slow.copies() == before
        with torch.inference_mode():
            assert torch.equal(base.to("slow").view(-1).cpu(), base.view(-1))
    """)


def test_the_current_device_and_stream_belong_to_the_thread(child):
    child("""
        from concurrent.futures import ThreadPoolExecutor
        def current():
            return torch.accelerator.current_device_index(), torch.accelerator.current_stream()
        assert torch.accelerator.is_available() and torch.accelerator.device_count() == 2
        assert torch.accelerator.current_accelerator().type == "slow"
        other = torch.Stream("slow:1")
        with other, ThreadPoolExecutor(1) as pool:
            assert current() == (1, other)
            assert torch.ones(1).to("slow").device.index == 1
            assert pool.submit(current).result() == (0, main)
        assert current() == (0, main)
    """)


def test_it_survives_forked_workers_and_exit_with_work_queued(child):
    child("""
        slow.hold(side)
        slow.busy(1000)
        loader = torch.utils.data.DataLoader(range(8), 2, num_workers=2, pin_memory=True)
        with side:
            batches = [batch.to("slow", non_blocking=True) for batch in loader]
        assert slow.async_copies() == 4
        if os.fork() == 0:
            del batches
            sys.exit()
        assert os.wait()[1] == 0
        large = torch.empty(1 << 24, pin_memory=True)
        with torch.Stream("slow"):
            for _ in range(100):
                large.to("slow", non_blocking=True)
    """)
