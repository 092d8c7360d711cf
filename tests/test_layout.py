"""import-linter checks the direction of imports. This checks that they go through the door."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import shmloader


def test_a_room_uses_only_what_another_exports():
    imports = [
        (node.module, alias.name)
        for path in Path(shmloader.__file__).parent.glob("*/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("shmloader.")
        for alias in node.names
    ]
    assert len(imports) > 50
    for module, name in imports:
        assert module.count(".") == 1
        assert name in importlib.import_module(module).__all__


def test_the_folders_of_csrc_include_each_other_in_no_circle():
    uses = {}
    for path in Path(__file__).parents[1].glob("csrc/*/*.[ch]*"):
        included = set(re.findall(r'#include "(\w+)/', path.read_text()))
        uses.setdefault(path.parent.name, set()).update(included - {path.parent.name})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert (order[0], order[-1]) == ("memory", "python")
