"""torchvision's and timm's transforms in native passes, with the same results."""

from .fused import call_on_stored, fuse, unfused
from .in_workers import forget_transforms, prepare_for_workers, wrap_imported_classes
from .timings import Report, timings

__all__ = [
    "Report",
    "call_on_stored",
    "forget_transforms",
    "fuse",
    "prepare_for_workers",
    "timings",
    "unfused",
    "wrap_imported_classes",
]
