"""What every room needs: torch's private names, the extension, cgroups, seeds and walking data."""

from . import cgroups, fields, object_graph, rng, seeding, torch_private
from .arguments import require_callable, require_int
from .extension import AVAILABLE, native

__all__ = [
    "AVAILABLE",
    "cgroups",
    "fields",
    "native",
    "object_graph",
    "require_callable",
    "require_int",
    "rng",
    "seeding",
    "torch_private",
]
