"""Starts, watches, replaces and stops worker processes. It needs POSIX."""

from .process_pool import ProcessPool
from .signals import interrupt_deferred

__all__ = ["ProcessPool", "interrupt_deferred"]
