"""Steps whose time is in affine warps and sharpness."""

from __future__ import annotations

from .rules import Rule

RULES: dict[str, type[Rule]] = {}
TIMM_RULES: dict[str, type[Rule]] = {}
