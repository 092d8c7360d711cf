"""Runs scripts in forks of an interpreter that has imported torch, which saves seconds for each.

Otherwise a script runs as under `python script.py`: as `__main__`, in a session of its own, and to
an ordinary exit. Only torch, NumPy, psutil and the modules in `preload` have been imported for it.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import types


def can_run(command, environment, usual_environment):
    """A variable that Python or a library reads as it starts needs a new interpreter."""
    if sys.platform != "linux" or command[0] != sys.executable or not command[1].endswith(".py"):
        return False
    return _read_at_start(environment) == _read_at_start(usual_environment)


def _read_at_start(environment):
    later = ("SHMLOADER_", "PYTEST_")
    return {name: value for name, value in environment.items() if not name.startswith(later)}


_servers = {}


def _server(environment, preload):
    """The socket of a server, which ends when this process closes that socket or exits."""
    key, variables = (os.getpid(), preload), _read_at_start(environment)
    if key in _servers and _servers[key][1] != variables:  # Libraries set some as tests run.
        ours, _, process = _servers.pop(key)
        ours.close()
        process.kill()
        process.wait()
    if key not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *preload],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        _servers[key] = ours, variables, process
    return _servers[key][0]


def run(command, cwd, environment, timeout, preload=()):
    """Returns the exit code, stdout and stderr. Whatever is left of its group is killed."""
    server, deadline = _server(environment, preload), time.monotonic() + timeout
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    request = pickle.dumps((command[1:], os.fspath(cwd or os.getcwd()), environment))
    socket.send_fds(server, [request], writers)
    for writer in writers:
        os.close(writer)
    output, open_ends = dict.fromkeys(readers, b""), [*readers, server]
    try:
        while open_ends:
            ready, _, _ = select.select(open_ends, [], [], max(deadline - time.monotonic(), 0))
            if not ready:
                raise subprocess.TimeoutExpired(command, timeout, *output.values())
            for end in ready:
                if end is server or not (piece := os.read(end, 1 << 16)):
                    open_ends.remove(end)
                else:
                    output[end] += piece
    finally:
        for reader in readers:
            os.close(reader)
        server.send(b"end")
        server.recv(16)  # The notice of its exit.
        code = int(server.recv(16))
    return code, *(output[reader].decode() for reader in readers)


def _serve(client):
    """Returns a request in each child, and exits in the server."""
    while True:
        request, ends, *_ = socket.recv_fds(client, 1 << 20, 2)
        if not request:
            os._exit(0)
        if (pid := os.fork()) == 0:
            os.setsid()
            client.close()
            os.dup2(ends[0], 1), os.dup2(ends[1], 2)
            for end in ends:
                os.close(end)
            return pickle.loads(request)
        for end in ends:
            os.close(end)
        _supervise(client, pid)


def _supervise(client, pid):
    """The child is reaped last, so that its pid is still its own when the group is killed."""
    has_exited = functools.partial(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
    while not has_exited() and not select.select([client], [], [], 0.005)[0]:
        pass
    with contextlib.suppress(ConnectionError):
        client.send(b"exited")
        client.recv(16)
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become(arguments, cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    path = os.path.abspath(arguments[0])
    sys.argv[:] = arguments
    sys.path.insert(0, os.path.dirname(path))
    sys.modules["numpy"].random.seed()
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    del sys.path[0]  # This folder has modules named like libraries.
    for name in ("psutil", "torch", *sys.argv[2:]):
        importlib.import_module(name)
    gc.freeze()  # Or each script would spend most of its time on collecting torch as it exits.
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
