"""The machine's /dev/shm is everyone's, so a test that lists or fills it mounts its own."""

import subprocess

import pytest


def with_shm(command, options="defaults"):
    """Runs `command` with an empty /dev/shm of its own."""
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount.append(f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$0" "$@"')
    if subprocess.run([*mount, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a mount namespace")
    return [*mount, *command]
