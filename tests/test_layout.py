"""import-linter checks the direction of imports. This checks that they go through the door."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("package", ["_loader", "_fetch"])
def test_the_files_of_a_package_import_each_other_in_no_circle(package):
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {path.stem: path for path in Path(shmloader.__file__).parent.glob(f"{package}/*.py")}
    uses = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                targets = [node.module] if node.module else [alias.name for alias in node.names]
                uses[name] |= {each if each in paths else "__init__" for each in targets}
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                assert f"shmloader.{package}" not in ast.unparse(node)  # It would hide an edge.
    assert sum(map(len, uses.values())) > len(paths)
    graphlib.TopologicalSorter(uses).prepare()  # Its CycleError names the files.


def test_the_folders_of_csrc_include_each_other_in_no_circle():
    uses = {}
    for path in Path(__file__).parents[1].glob("csrc/*/*.[ch]*"):
        included = set(re.findall(r'#include "(\w+)/', path.read_text()))
        uses.setdefault(path.parent.name, set()).update(included - {path.parent.name})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert (order[0], order[-1]) == ("memory", "python")
