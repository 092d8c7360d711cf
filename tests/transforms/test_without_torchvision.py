"""The rest of `fuse` is tested in tests/integrations/vision."""

import pickle

from shmloader import fuse


def test_any_callable_runs_as_it_is():
    fused = pickle.loads(pickle.dumps(fuse(round)))
    assert (fused(2.26, ndigits=1), fused(2.26, 1), fused(2.26)) == (2.3, 2.3, 2)
    assert "as it is (no kernel)" in repr(fused)
