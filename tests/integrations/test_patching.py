"""A hook that does not fit the installed library warns once and steps aside."""

import types

import pytest

from shmloader._integrations.patching import Hook, patch


def library():
    module = types.ModuleType("library")
    exec("def first(loader): return loader\ndef second(loader, size=2): return size", vars(module))
    return module


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def test_hooks_reach_names_that_were_imported_earlier_and_can_be_undone():
    module = library()
    second = module.second
    (undo,) = patch(module, [Hook("second", doubled, needs=("size",))], "unused")
    assert (second(0), second(0, size=5)) == (4, 10)
    undo()
    assert second(0) == 2


@pytest.mark.parametrize("misfit", [Hook("third", doubled), Hook("second", doubled, ("count",))])
def test_one_hook_that_does_not_fit_leaves_all_unset(recwarn, misfit):
    module = library()
    for _ in range(2):
        assert patch(module, [Hook("first", doubled), misfit], f"No {misfit.path}.") == []
    assert module.first(1) == 1
    assert [str(warning.message) for warning in recwarn] == [f"No {misfit.path}."]
