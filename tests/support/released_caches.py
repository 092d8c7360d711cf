"""Datasets whose kept caches, as version 0.3.0 filled them, are in fixtures/kept-caches.json."""

import importlib.util
import sys

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

INSTALLED = """
def label(index):
    return index % 3

class Rows:
    def __init__(self, function):
        self.function, self.classes = function, {"cat", "dog", "bird"}
    def __len__(self):
        return 6
    def __getitem__(self, index):
        return self.function(index)
"""


def installed(folder, name, source):
    """Imports a module from a folder that is named as pip's is."""
    (site := folder / "site-packages").mkdir(exist_ok=True)
    (site / f"{name}.py").write_text(source)
    sys.modules.pop(name, None)
    spec = importlib.util.spec_from_file_location(name, site / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(source, spec.origin, "exec"), vars(module))
    return module


def datasets(folder):
    project = installed(folder, "installed_rows", INSTALLED)
    table = TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6))
    return {
        "torch's classes": Subset(ConcatDataset([table, range(3)]), [7, 0, 5]),
        "an array": np.arange(10).reshape(5, 2),
        "an installed class": project.Rows(project.label),
    }
