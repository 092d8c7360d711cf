"""Other libraries, and every patch of their code. Importing a module registers its hooks."""

from . import accelerate, child_processes, distributed_checkpoint, keras, lightning, ray_train
from .stock_loaders import checked, install, uninstall
from .tensorflow import to_tf_dataset
from .wrapped_loaders import stats

__all__ = [
    "accelerate",
    "checked",
    "child_processes",
    "distributed_checkpoint",
    "install",
    "keras",
    "lightning",
    "ray_train",
    "stats",
    "to_tf_dataset",
    "uninstall",
]
