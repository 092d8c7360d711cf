"""Wrappers are set all together or not at all, and can be taken off again."""

import gc
import sys
import types

import pytest

from shmloader._integrations.patching import Patch

pytestmark = pytest.mark.patches


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """It is not imported yet."""
    (tmp_path / "library.py").write_text("def one(): return 1\ndef size(of=2): return of\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: __import__("library")
    sys.modules.pop("library", None)


def test_wrappers_reach_names_that_were_imported_earlier_and_can_be_undone(library):
    original, script = library().size, {}
    exec("from library import size as renamed", script)
    (patch := Patch("library", {"size": doubled})).apply()
    assert (library().size(), script["renamed"](of=5)) == (4, 10)
    patch.undo()
    assert library().size is script["renamed"] is original


def test_they_reach_a_module_that_the_collector_has_frozen(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "script", script := types.ModuleType("script"))
    exec("from library import one", vars(script))
    gc.collect()  # Or the garbage of earlier tests would be frozen too.
    gc.freeze()
    (patch := Patch("library", {"one": doubled})).apply()
    assert script.one() == 2
    patch.undo()


def test_a_patch_waits_for_the_import_unless_it_is_undone(library):
    before = list(sys.meta_path)
    (patch := Patch("library", {"one": doubled})).apply()
    patch.undo()
    assert sys.meta_path == before
    patch.apply()
    assert library().one() == 2
    assert sys.meta_path == before


def test_undoing_leaves_a_later_wrapper_of_another_librarys_in_place(library):
    (patch := Patch("library", {"one": doubled})).apply()
    ours = library().one
    library().one = lambda: ours() + 10
    patch.undo()
    assert library().one() == 11


def test_one_function_that_is_missing_leaves_all_as_they_were(library):
    (patch := Patch("library", {"one": doubled, "third": doubled})).apply()
    assert patch.obstacle() is None
    assert library().one() == 1
    assert "lacks library.third" in patch.obstacle()
