"""`fuse`: torchvision's transforms in native passes, with the same results."""

from .fused import call_on_stored, fuse, unfused

__all__ = ["call_on_stored", "fuse", "unfused"]
