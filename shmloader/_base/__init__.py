"""What every room needs: torch's private names, the extension, cgroups, seeds and walking data."""

from . import cgroups, fields, machine, object_graph, rng, seeding, torch_private
from .arguments import require_callable, require_int
from .digests import Incomparable, digest
from .extension import AVAILABLE, HANDOFF, native
from .patches import MAY_PATCH

__all__ = [
    "AVAILABLE",
    "HANDOFF",
    "MAY_PATCH",
    "Incomparable",
    "cgroups",
    "digest",
    "fields",
    "machine",
    "native",
    "object_graph",
    "require_callable",
    "require_int",
    "rng",
    "seeding",
    "torch_private",
]
