"""What a cache offers to the fused steps."""

from __future__ import annotations

from typing import Any, Protocol


class StoredImage(Protocol):
    """A PIL image whose pixels lie in a cache."""

    @property
    def info(self) -> dict[Any, Any]: ...

    def as_array(self) -> Any:
        """A read-only view of an RGB or L image's pixels, or else None."""

    def as_image(self) -> Any: ...
