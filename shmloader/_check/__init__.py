"""Finds what is wrong with a loader, by running it without leaving a trace."""

from . import dry_run
from .checker import check

__all__ = ["check", "dry_run"]
