"""The switch for everything that shmloader changes in a process or in another library."""

import os

MAY_PATCH = os.environ.get("SHMLOADER_PATCH") != "0"
