"""`fuse`: torchvision's transforms in native passes, with the same results."""

from .fused import can_fuse, fuse

__all__ = ["can_fuse", "fuse"]
