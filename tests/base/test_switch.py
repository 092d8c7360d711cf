"""SHMLOADER_PATCH=0 leaves other libraries as they are, in the workers too."""

import pytest

from support.processes import run, script

LOOK = """
    import _signal, fcntl, gc
    from numpy._core.multiarray import get_handler_name
    from torch.utils.data._utils.collate import default_collate_fn_map

    def state():
        tensor = torch.ones(1 << 20)
        return {
            "signal": id(_signal.signal),
            "SIGINT": signal.getsignal(signal.SIGINT) is signal.default_int_handler,
            "flock": id(fcntl.flock),
            "collate map": list(map(id, default_collate_fn_map.values())),
            "shared storage": id(torch.UntypedStorage._new_shared.__func__),
            "gc": gc.get_freeze_count(),
            "NumPy's allocator": get_handler_name(),
            "torch's allocator": is_in_ring(region_of(tensor.data_ptr())),
        }

    gc.unfreeze()  # The interpreter that scripts fork from has frozen its objects.
    before, file = state(), open(__file__)
    list(DataLoader(torch.ones(8, 1 << 20), 2))
    for workers in (0, 1):
        (seen,) = DataLoader(range(1), num_workers=workers, collate_fn=lambda _: state())
        print(sorted(name for name in before if seen[name] != before[name]))
    assert state() == before
"""


@pytest.mark.parametrize(("switch", "count"), [("0", 1), ("", 8)])
def test_only_workers_are_patched_and_the_switch_stops_that(tmp_path, switch, count):
    out = run(script(tmp_path, LOOK), SHMLOADER_PATCH=switch).stdout
    in_process, in_worker = map(eval, out.splitlines())
    assert in_process == []
    assert "SIGINT" in in_worker  # As stock's, a worker has signal handlers of its own.
    assert len(in_worker) == count
