"""Mounts that only one command sees. The machine's own are everyone's, so no test touches them."""

import subprocess

import pytest


def after_mounting(mounts, command):
    """Runs the shell command `mounts`, and then `command`, in a mount namespace of their own."""
    unshare = ["unshare", "--map-root-user", "--mount", "--propagation=private", "sh", "-c"]
    if subprocess.run([*unshare, "mount -t tmpfs tmpfs /dev/shm"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return [*unshare, f'{mounts} && exec "$0" "$@"', *command]


def with_shm(command, options="defaults"):
    """Runs `command` with an empty /dev/shm of its own."""
    return after_mounting(f"mount -t tmpfs -o {options} tmpfs /dev/shm", command)


def with_empty_proc(command):
    """The command may fill it."""
    return after_mounting("mount -t tmpfs tmpfs /proc", command)


def on_its_own_machine(command):
    """`command` has no network but its own loopback, and all that it starts ends with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    unshare += ["--mount-proc", "sh", "-c"]
    if subprocess.run([*unshare, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("needs network and pid namespaces, and ip")
    return [*unshare, 'ip link set lo up && "$0" "$@"; exit $?', *command]
