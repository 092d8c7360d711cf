"""Other libraries, and every patch of their code. Importing a module registers its hooks."""

from . import accelerate, distributed_checkpoint, keras, lightning
from .stock_loaders import install, uninstall
from .tensorflow import to_tf_dataset
from .wrapped_loaders import stats

__all__ = [
    "accelerate",
    "distributed_checkpoint",
    "install",
    "keras",
    "lightning",
    "stats",
    "to_tf_dataset",
    "uninstall",
]
