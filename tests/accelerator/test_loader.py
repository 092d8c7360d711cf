"""device= on an accelerator whose copies are asynchronous. Each safeguard is shown to be needed."""

import sys
from pathlib import Path

import pytest

from support import accelerator
from support.processes import run


def failures(*mutation):
    accelerator.build()
    result = run([sys.executable, Path(__file__).with_name("scenarios.py"), *mutation])
    return result.stdout.split(), result.stderr


def test_every_scenario():
    assert failures() == ([], "")


@pytest.mark.parametrize(
    ("old", "new", "scenario"),
    [
        ("stream.wait_event(self._done.event)", "pass", "a_step_waits_for_its_copy"),
        ("tensor.record_stream(stream)", "pass", "a_batch_is_not_reused_while_a_step_may_read_it"),
        ("self.hand_over()", "pass", "an_objects_own_to_may_compute_with_what_it_copied"),
        ("self._is_ours and tensor", "tensor", "the_datasets_pinned_buffer_may_be_written_again"),
        ("AHEAD = 4", "AHEAD = 99", "the_loop_gets_only_four_steps_ahead_of_the_device"),
    ],
)
@pytest.mark.long
def test_without_a_safeguard_a_batch_is_wrong(old, new, scenario):
    assert failures(old, new, scenario)[0] == [scenario]
