"""import-linter checks the direction of imports. This checks that they go through the door."""

import ast
import importlib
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
