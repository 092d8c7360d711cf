"""The commands of `python -m shmloader`."""

from .doctor import doctor
from .run import run, set_up

__all__ = ["doctor", "run", "set_up"]
