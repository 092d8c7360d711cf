"""The commands of `python -m shmloader`."""

from .doctor import doctor
from .run import parse_settings, run, set_up

__all__ = ["doctor", "parse_settings", "run", "set_up"]
