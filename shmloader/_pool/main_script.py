"""Tells which of the main script's names a spawned child has after importing it."""

from __future__ import annotations

import ast
import functools
import sys
import tokenize
from collections.abc import Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def child_has(name: str) -> bool:
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    module = getattr(getattr(main, "__spec__", None), "name", "")
    # multiprocessing imports neither a notebook nor a package's __main__ again.
    if path is None or module.rpartition(".")[2] == "__main__":
        return False
    guarded = _guarded_names(path)
    return guarded is not None and name not in guarded


@functools.cache
def _guarded_names(path: str) -> frozenset[str] | None:
    """Names bound only when the file runs as the main program. None if it cannot be read."""
    try:
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return None
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            names.update(node.names)
    for node in _module_level(tree):
        if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test):
            for bound in _module_level(node):
                if isinstance(bound, _DEFINITIONS):
                    names.add(bound.name)
                elif isinstance(bound, ast.Name) and isinstance(bound.ctx, ast.Store):
                    names.add(bound.id)
    return frozenset(names)


def _module_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_DEFINITIONS, ast.Lambda)):
            yield from _module_level(child)
