"""Makes a child's kernel seem to misbehave, by preloading replacements for its system calls."""

import subprocess

_HEADERS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
"""
_FAILING_REMAP = """
void* mmap(void* at, size_t size, int access, int flags, int fd, off_t offset) {
  if ((flags & MAP_FIXED) && (flags & MAP_PRIVATE) && (flags & MAP_NORESERVE) && fd >= 0) {
    %s
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return (void*)syscall(SYS_mmap, at, size, access, flags, fd, offset);
}"""
_NO_LOCK = """
int fcntl(int fd, int command, ...) {
  __builtin_va_list rest;
  __builtin_va_start(rest, command);
  long argument = __builtin_va_arg(rest, long);
  if (command == F_OFD_SETLK) return %s;
  return syscall(SYS_fcntl, fd, command, argument);
}"""
_COMMIT_LIMIT = """
int fallocate(int fd, int mode, off_t offset, off_t size) {
  if (mode == 0 && size >= 1 << 20) return errno = ENOSPC, -1;
  return syscall(SYS_fallocate, fd, mode, offset, size);
}"""
SHIMS = {
    "the commit limit is reached": _COMMIT_LIMIT,
    "advice is ignored": "int madvise(void* at, size_t size, int advice) { return 0; }",
    "a remap fails": _FAILING_REMAP % "",
    "a remap fails after unmapping": _FAILING_REMAP % "munmap(at, size);",
    "there are no file locks": _NO_LOCK % "errno = EINVAL, -1",
    "file locks do not last": _NO_LOCK % "0",
}


def preloading(folder, *names):
    """The environment for a process in which all of `names` hold."""
    source = _HEADERS + "\n".join(SHIMS[name] for name in names)
    library = folder / "shim.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
