"""Entries in a file, which any process of the same user on the machine may read and add to.

The file is a header, a record for each slot, and the entries. It is read and written with system
calls and never mapped, so a full disk or a cut-off file cannot cause a bus error. Nothing relies on
the order in which writes reach the disk: header, record and entry each have a checksum, and what
fails its check counts as missing. The lock only keeps writers from claiming the same room.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import threading
import time
import warnings
import weakref
import zlib
from collections.abc import Iterator
from multiprocessing import util
from typing import Any, NamedTuple

import numpy as np

from shmloader._base import native
from shmloader._transport import Descriptor

from . import cache_files, identity
from .entries import Pieces
from .stores import Counts, Store

if sys.platform != "win32":
    import fcntl

# It is in the file's name and header, and covers entries.py and the checksum too.
FORMAT = 1

_MAGIC = b"shmloader cache\0"
_EVIDENCE_COUNT, _EVIDENCE_BYTES = 4, 16
_UNKNOWN = bytes(_EVIDENCE_BYTES)
_HEADER = struct.Struct(f"<16sI8s{_EVIDENCE_COUNT * _EVIDENCE_BYTES}sQ")
_RECORD = struct.Struct("<QQQ")  # An entry's offset, size and checksum.
_OWNER = struct.Struct("<Q")  # Before each entry: its slot, plus one.
_CRC = struct.Struct("<I")
_RECORD_BYTES, _PAGE, _ALIGNMENT = 32, 4096, 8
_SMALL = 32 << 10
_PATIENCE_S = 1.0  # With a process that may have been stopped.
_MOST_LEFT_FREE = 1 << 30

# The slots of the anonymous store, in which a process and its workers keep what they all know.
_OPENED, _FULL, _CLOSED, _WARNED, _VARIANT, _OLD_CODE, _KNOWN_SLOT, _CLAIMED = range(8)
_EVIDENCE = _CLAIMED + _EVIDENCE_COUNT

# A lock on a file belongs to the whole process. By pid, because a fork may copy one that is held.
_thread_locks: dict[int, threading.Lock] = {}


class _Header(NamedTuple):
    # Every record's check covers it, so a new one disowns what was or is being written for the old.
    salt: bytes
    evidence: bytes
    entry_count: int = 0


def _with_check(data: bytes, context: bytes = b"") -> bytes:
    return data + _CRC.pack(zlib.crc32(context + data))


def _agree(ours: bytes, theirs: bytes) -> bool:
    spans = (slice(at, at + _EVIDENCE_BYTES) for at in range(0, len(ours), _EVIDENCE_BYTES))
    return all(ours[s] == theirs[s] or _UNKNOWN in (ours[s], theirs[s]) for s in spans)


class FileStore(Store):
    def __init__(
        self,
        slot_count: int,
        max_bytes: int,
        directory: str,
        name: str,
        is_kept: bool,
        attributes: bytes | None = None,
    ) -> None:
        """`attributes` is the dataset's `identity.of_attributes`, or None if it is frozen."""
        super().__init__(_EVIDENCE + _EVIDENCE_COUNT, 256 * _PAGE)
        self.slot_count, self._max_bytes = slot_count, max_bytes
        self.directory, self.is_kept, self._attributes = directory, is_kept, attributes
        self._data_start = _PAGE + -(-slot_count * _RECORD_BYTES // _PAGE) * _PAGE
        self._is_in_memory = cache_files.prepare(directory)
        ending = "kept" if is_kept else "temporary"
        self._path = os.path.join(directory, f"shmloader-{FORMAT}_{name}.{ending}")
        cache_files.remove_abandoned(directory)
        if not is_kept:
            # Unlike weakref.finalize, it runs at the end of a multiprocessing child too, and only
            # in the process that made it.
            membership = cache_files.join(self._path), self._path
            util.Finalize(self, cache_files.leave, membership, exitpriority=0)
            cache_files.remove_abandoned_at_exit(directory, os.getpid())
        fd, self._can_write = cache_files.open_samples(self._path)
        self._own(fd)
        self._opened: _Header | None = None
        self._has_patience = True

    def _own(self, fd: int) -> None:
        self._fd = fd
        os.set_inheritable(fd, False)
        weakref.finalize(self, os.close, fd).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fd": Descriptor(self._fd)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own(state["_fd"].fd)

    def needs_evidence(self) -> bool:
        if self._opened is None and (noted := self._shared.find(_OPENED)) is not None:
            if variant := self._shared.find(_VARIANT):
                self.variant = (bytes(variant),)
            self._opened = _Header(bytes(noted[:8]), bytes(noted[8:]))
        return self._opened is None

    def missing_evidence(self, count: int, may_sleep: bool) -> Iterator[int]:
        """Workers divide the loading among them, and then do what another is slow to finish."""
        yield from (at for at in range(count) if self._is_first(_CLAIMED + at))
        deadline = time.monotonic() + (_PATIENCE_S if may_sleep else 0)
        for position in range(count):
            while self._shared.find(_EVIDENCE + position) is None:
                if time.monotonic() < deadline:
                    time.sleep(0.001)
                else:
                    yield position

    def give_evidence(self, position: int, fingerprint: bytes | None) -> None:
        self._note(_EVIDENCE + position, (fingerprint or _UNKNOWN)[:_EVIDENCE_BYTES])

    def give_code_evidence(self, fingerprint: bytes, without_installed: bytes) -> None:
        self._note(_OLD_CODE, without_installed[:_EVIDENCE_BYTES])
        self.give_evidence(0, fingerprint)

    def known_slot(self) -> int | None:
        noted = self._shared.find(_KNOWN_SLOT)
        return None if noted is None else int(bytes(noted))

    def open(self) -> None:
        given = (self._shared.find(_EVIDENCE + at) for at in range(_EVIDENCE_COUNT))
        joined = b"".join(each or _UNKNOWN for each in given)
        with self._locked() as has_lock:
            if not self.needs_evidence():
                return
            if (header := self._read_header()) is not None:
                header = self._with_new_code_evidence(header, joined[:_EVIDENCE_BYTES], has_lock)
            differs = header is not None and not _agree(joined, header.evidence)
            if header is None or differs:
                header = _Header(os.urandom(8), joined)
                if has_lock:
                    with self._stopping_at_errors():
                        os.ftruncate(self._fd, 0)
                        self._write_header(header)
                else:
                    self._note(_CLOSED)
            self._note(_OPENED, header.salt + header.evidence)
            self.needs_evidence()
        if differs:
            outcome = "starts afresh" if has_lock else "cannot be changed, and is not used"
            message = (
                f"The dataset's code or samples differ from those that filled {self._path!r}, so "
                f"that cache {outcome}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _with_new_code_evidence(self, header: _Header, code: bytes, has_lock: bool) -> _Header:
        """Upgrades the header of a file that version 0.3 has filled."""
        stored, samples = header.evidence[:_EVIDENCE_BYTES], header.evidence[_EVIDENCE_BYTES:]
        if stored != code and stored == bytes(self._shared.find(_OLD_CODE) or b""):
            header = header._replace(evidence=code + samples)
            if has_lock:
                with self._stopping_at_errors():
                    self._write_header(header)
        return header

    def note_variant(self, dataset: Any) -> None:
        if self._attributes is not None and self._shared.find(_VARIANT) is None:
            now = identity.of_attributes(dataset)
            self._note(_VARIANT, b"" if now == self._attributes else now)

    def find(self, slot: int) -> memoryview | None:
        try:
            if (record := self._read_record(slot)) is None:
                return None
            offset, size, checksum = record
            entry = np.empty(size, np.uint8)
            view, done = entry.data, 0
            while done < size and (count := os.preadv(self._fd, [view[done:]], offset + done)):
                done += count
        except OSError:
            return None
        if done < size or native.checksum((entry,)) != checksum:
            return None
        self._note(_KNOWN_SLOT, b"%d" % slot)
        return view

    def add(self, slot: int, pieces: Pieces, replaces: bool) -> None:
        size = sum(map(len, pieces))
        if not self.takes_more() or (not replaces and self.find(slot) is not None):
            return
        with self._stopping_at_errors():
            offset = self._claim(slot, size)
            if offset is None:
                return
            record = _RECORD.pack(offset, size, native.checksum(pieces))
            pieces, at = (_OWNER.pack(slot + 1), *pieces), offset - _OWNER.size
            for piece in [b"".join(pieces)] if size < _SMALL else pieces:
                self._write(piece, at)
                at += len(piece)
            self._write(_with_check(record, self._context(slot)), _PAGE + slot * _RECORD_BYTES)
            self._note(_KNOWN_SLOT, b"%d" % slot)

    def _claim(self, slot: int, size: int) -> int | None:
        """Where to write an entry, if there is room."""
        record = self._read_record(slot)
        if record is not None and record[1] == size:  # A repair takes no more room.
            is_inside = record[0] + size <= self._data_start + self._used_bytes()
            owner = os.pread(self._fd, _OWNER.size, record[0] - _OWNER.size)
            if is_inside and owner == _OWNER.pack(slot + 1):
                return record[0]
        needed = _OWNER.size + size + -size % _ALIGNMENT
        if shortage := self._shortage(needed):
            self._stop(shortage)
            return None
        with self._locked() as has_lock:
            if not has_lock or self._opened is None:
                return None
            header = self._read_header() or self._opened
            if header.salt != self._opened.salt:
                self._stop("a process with a different dataset has taken the file over")
                return None
            used = self._used_bytes()
            if used + needed > self._max_bytes:
                self._note(_FULL)
                if used >= self._max_bytes // 2:  # One outsize sample says nothing of the rest.
                    self._note(_CLOSED)
                return None
            os.ftruncate(self._fd, self._data_start + used + needed)
            count = min(header.entry_count + (record is None), self.slot_count)
            self._write_header(header._replace(entry_count=count))
        return self._data_start + used + _OWNER.size

    def _used_bytes(self) -> int:
        """Room is claimed by making the file longer, so what is cut off can be claimed again."""
        return max(os.fstat(self._fd).st_size - self._data_start, 0)

    def _shortage(self, size: int) -> str | None:
        """The rest of the job needs some room too, such as for its checkpoints."""
        disk = os.fstatvfs(self._fd)
        left_free = min(disk.f_blocks * disk.f_frsize // 20, _MOST_LEFT_FREE)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < size + left_free:
            return "its disk is almost full"
        if self._is_in_memory and not native.has_room_to_spare(size):
            return "memory is almost full"
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Gives whether it got the lock. The kernel lets go of that of a process that dies."""
        with _thread_locks.setdefault(os.getpid(), threading.Lock()):
            has_lock = self._can_write and self._take_lock()
            try:
                yield has_lock
            finally:
                if has_lock:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _take_lock(self) -> bool:
        deadline, pause_s = time.monotonic() + (_PATIENCE_S if self._has_patience else 0), 2e-5
        while True:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                if time.monotonic() >= deadline:
                    self._has_patience = False
                    return False
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 0.005)
            else:
                self._has_patience = True
                return True

    def _context(self, slot: int) -> bytes:
        return (self._opened.salt if self._opened else b"") + _OWNER.pack(slot)

    def _read_record(self, slot: int) -> tuple[int, int, int] | None:
        data = os.pread(self._fd, _RECORD.size + _CRC.size, _PAGE + slot * _RECORD_BYTES)
        if data != _with_check(data[: _RECORD.size], self._context(slot)):
            return None
        record: tuple[int, int, int] = _RECORD.unpack_from(data)
        return record if record[1] else None

    def _read_header(self) -> _Header | None:
        with contextlib.suppress(OSError):
            data = os.pread(self._fd, _HEADER.size + _CRC.size, 0)
            if data == _with_check(data[: _HEADER.size]):
                magic, version, *fields = _HEADER.unpack_from(data)
                if (magic, version) == (_MAGIC, FORMAT):
                    return _Header(*fields)
        return None

    def _write_header(self, header: _Header) -> None:
        self._write(_with_check(_HEADER.pack(_MAGIC, FORMAT, *header)), 0)

    def _write(self, data: Any, offset: int) -> None:
        view, done = memoryview(data), 0
        while done < len(view):
            done += os.pwrite(self._fd, view[done:], offset + done)

    @contextlib.contextmanager
    def _stopping_at_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stop(f"it cannot write ({error.strerror})")

    def _stop(self, reason: str) -> None:
        self._note(_FULL)
        self._note(_CLOSED)
        if self._is_first(_WARNED):
            message = (
                f"The cache in {self.directory!r} stops filling, because {reason}. Samples that "
                "it lacks are loaded each time."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _note(self, slot: int, value: bytes = b"") -> None:
        """The first value stays."""
        self._shared.add(slot, (value,), False)

    def _is_first(self, slot: int) -> bool:
        """True for one call, among all of this process and its workers."""
        if self._shared.find(slot) is not None:
            return False
        self._note(slot, token := os.urandom(8))
        return bytes(self._shared.find(slot) or b"") == token

    def takes_more(self) -> bool:
        return self._can_write and self._shared.find(_CLOSED) is None

    def is_full(self) -> bool:
        return self._shared.find(_FULL) is not None

    def counts(self) -> Counts:
        header = self._read_header() or self._read_header() or _Header(b"", b"")  # Or it was torn.
        return Counts(*self._shared.counts()[:2], header.entry_count, self._used_bytes())
