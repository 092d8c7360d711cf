"""What the C++ extension, `shmloader._C`, offers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_R = TypeVar("_R")

HUNG_UP: int

class Memory:
    """A writable buffer over all of a shared file. It does not need `fd` to stay open."""

    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Collector:
    """A pickler's file and its `reducer_override`. It gathers the pickle and the plain leaves."""

    def __init__(
        self, tensors: bool, arrays: bool, reduce_permuted: Callable[[Any], Any] | None, /
    ) -> None: ...
    def reduce(self, obj: object, /) -> Any: ...
    def write(self, piece: bytes, /) -> None: ...

class Parcel:
    """A result that has arrived, and holds its spans."""

    def open(self) -> Any:
        """Makes its leaves and unpickles it. Once only."""

class Tally:
    def bytes(self) -> int:
        """What the live batches of the ports that were given this tally hold."""

class Lender:
    """Gives a batch its memory: from a `SpareStorages`, or with None from the ring."""

    def __init__(self, spare: object, /) -> None: ...
    def call(self, function: Callable[[_T], _R], argument: _T, /) -> _R: ...
    def gather(self, dataset: Any, indices: Any, as_arrays: bool, describe: object, /) -> Any:
        """The batch, straight from the dataset's tables. None where the result could differ."""
    def rest(self) -> None:
        """Frees what it keeps for reuse."""

class SampleStore:
    """Numbered entries that processes share. It takes over `fd`, or with -1 makes a new file."""

    def __init__(self, fd: int, slot_count: int, max_bytes: int, /) -> None: ...
    def fileno(self) -> int: ...
    def find(self, slot: int, /) -> memoryview | None:
        """The entry in place. The view does not keep the store alive."""
    def add(self, slot: int, pieces: tuple[Any, ...], replaces: bool, /) -> None:
        """Each piece is a bytes object, or a contiguous array of bytes."""
    def count_read(self, is_hit: bool, /) -> None: ...
    def is_full(self) -> bool:
        """Whether it has turned an entry away."""
    def is_closed(self) -> bool:
        """Whether smaller ones are not worth trying either."""
    def counts(self) -> tuple[int, int, int, int]:
        """Hits, misses, entries and bytes."""

def checksum(pieces: tuple[Any, ...], /) -> int:
    """64 bits, of the pieces joined. They are as `SampleStore.add` takes them."""

def memory_at(address: int, size: int, /) -> memoryview:
    """A writable view, which keeps nothing alive."""

def has_room_to_spare(size: int, /) -> bool:
    """Whether a cache may take so much more memory."""

class Ring:
    def __init__(self, initial_bytes: int, /) -> None: ...
    def fileno(self) -> int: ...
    def usage(self) -> tuple[int, int]:
        """Bytes that have pages and are in no batch, and how many batches it has carried."""
    def link_bytes(self) -> int:
        """The size of its last worker's link, through which tasks and small leaves pass."""
    def shrink(self) -> None:
        """Gives those pages back. Its worker, if it has one, does that when it is next idle."""
    def begin_epoch(self) -> None: ...
    def close(self) -> None: ...

class ConsumerPort:
    """The consumer's end of one worker. It duplicates `bell`."""

    def __init__(
        self, ring: Ring, tally: Tally, depth: int, task_bytes: int, bell: int, /
    ) -> None: ...
    def take_link_fd(self) -> int:
        """The descriptor that the worker needs. The caller closes it."""
    def send(self, kind: int, id: int, ticket: int, body: bytes, /) -> None:
        """Never blocks. Tickets count from 0; a task with -1 cannot be claimed."""
    def receive(self) -> tuple[int, int, Parcel, float, int, bytes]:
        """The next result's kind, id, contents, seconds in the worker, bytes and timing."""
    def claim(self, ticket: int, /) -> bool:
        """Takes back the task that the worker would start next, if this is its ticket."""
    def want_stack(self, wanted: bool, /) -> None: ...
    def begun(self) -> bool:
        """Whether the process has come as far as our code."""
    def started(self) -> bool:
        """Whether it is ready for tasks."""
    def interrupted(self) -> bool:
        """Whether Ctrl-C was pressed during its task. After a stop, a second SIGINT raises."""
    def cleaning_up(self) -> bool: ...
    def sample_in_hand(self) -> int:
        """What the worker last gave to `note_sample`, or -1."""
    def hung_up(self) -> bool: ...
    def times(self) -> tuple[float, ...]:
        """The fields of a `Clocks`."""
    def ignore_sigterm(self, ignore: bool, /) -> None: ...
    def obey_sigterm(self) -> None:
        """Overrides `ignore_sigterm` for good."""
    def request_stop(self) -> None: ...
    def close(self, worker_is_dead: bool, /) -> None:
        """Readies the ring for another worker, or closes it if this one may still write."""

class WorkerPort:
    """Makes this process a worker. It takes over the descriptors."""

    def __init__(self, link_fd: int, ring_fd: int, bell: int, consumer_pid: int, /) -> None: ...
    def next_task(self) -> tuple[int, int, bytes] | None:
        """Waits for a task's kind, id and body. None means exit."""
    def has_task(self) -> bool: ...
    def note_sample(self, position: int, /) -> None: ...
    def stop_flag(self) -> Sequence[int]:
        """One byte, which is set once the worker should exit."""
    def begin_cleanup(self) -> bool:
        """From now on SIGINT raises nothing. False after `obey_sigterm`: it would be cut short."""
    def on_stack_request(self, write_stack: Callable[[], None], /) -> None:
        """Once for each process. The function runs on a thread of its own."""
    def handle_signal(self, number: int, /) -> None:
        """Installs the worker's handler for SIGINT or SIGTERM."""
    def publish(
        self, kind: int, id: int, value: Collector, began_at: float, fetch: float, collate: float, /
    ) -> bool:
        """Sends a result, and returns whether it did not fit into the ring."""

def bind_torch(library: bytes, tensor: type, strided: torch.layout, /) -> None:
    """`library` is the path of a loaded file that links to LibTorch. A `use_` call must follow."""

def use_stable_abi(find_operator: Callable[[str], object], /) -> None: ...
def use_dlpack(
    from_dlpack: object,
    empty: object,
    cpu: torch.device,
    dtypes: list[tuple[torch.dtype, int, int, int]],
    /,
) -> None:
    """Each dtype comes with torch's number for it, its size, and its DLPack code or -1."""

def transport() -> str: ...
def watch_cgroups(*limits: tuple[int, bytes, bytes, bool]) -> None:
    """Each is a `cgroups.MemoryLimit`."""

def memory_rooms() -> list[tuple[int, int]]:
    """The free and total bytes of the machine and of each watched cgroup, where they are known."""

def set_python_handler(setter: Callable[[int, Any], Any], number: int, handler: Any, /) -> Any:
    """Calls `setter`, which is `signal.signal`, and puts back the native handler."""

def create_file(size: int, /) -> int:
    """The descriptor of new, committed, anonymous shared memory."""

def empty_bytes(size: int, /) -> torch.Tensor:
    """An aligned uint8 tensor; in a worker, a large one lies in the ring."""

def collate(as_arrays: bool, fallback: Callable[[Any], Any], samples: Any, /) -> Any:
    """Default collation of what is plain. Each other column goes to `fallback`."""

def count_bytes(batch: Any, /) -> int:
    """Of its tensors and arrays. It runs none of the user's code."""

def let_libraries_borrow() -> None:
    """For workers only. From now on, torch and NumPy allocate in the ring while a lender calls."""

def tune_malloc() -> None:
    """Has glibc keep freed memory, unless the environment has its own settings for that."""

def let_leases_trim_heap() -> None:
    """From now on, glibc gives free pages back after many small leaves have been dropped."""

def find_open_files() -> bytes:
    """The regular files that are open read-only, with their offsets, for `reopen_files`."""

def reopen_files(found: bytes, /) -> tuple[dict[int, int], bool]:
    """Returns the inherited openings that it kept, by descriptor, and whether any has a lock."""

def render_values(
    source: Any, edits: list[Any], table: bytes, address: int, pixel_count: int, as_planes: bool, /
) -> None:
    """Edits an 8-bit image, and writes each value's item of `table` to `address`, without gaps.

    `source` is a CHW tensor, an HW or HWC array, or (bytes or Arrow capsule, height, width,
    channels) with four bytes to a colour pixel. Each edit is one of
        ("crop", top, left, height, width), ("flip_left_right",), ("flip_top_bottom",),
        ("pad", left, top, right, bottom, padding_mode, (red, green, blue)),
        ("resize", height, width, filter, "pillow" or "torch", is_height_first, *crop),
        ("brightness", factor), ("contrast", factor), ("saturation", factor), ("hue", shift).
    """

def render_bytes(source: Any, edits: list[Any], height: int, width: int, /) -> bytes:
    """The edited image, with one byte to a grey pixel and four to a colour one."""

def warp_image(
    source: Any, height: int, width: int, matrix: Any, is_bicubic: bool, fill: bytes, /
) -> bytes:
    """Pillow's affine transform by six numbers, bilinear or bicubic, laid out as `render_bytes`."""

def smooth_image(source: Any, /) -> bytes:
    """Pillow's SMOOTH filter, laid out as `render_bytes`."""

def image_kernels() -> list[str]:
    """The instruction sets that this processor has kernels for. The first is the default."""

def use_image_kernels(name: str, /) -> None: ...
def bind_codec(
    leaf_at: object,
    loads: object,
    reduce_unusual: object,
    registered: dict[type, Any],
    definitions: dict[int, Any],
    user_dict: type,
    /,
) -> None: ...
def leaf_at(position: int, /) -> Any:
    """What a pickle calls for a leaf."""

def pack(value: Collector, /) -> bytes:
    """A bare pickle, or a self-contained message. The first byte of a message is zero."""

def unpack(message: bytes, /) -> Any: ...
def wait_for_result(ports: list[ConsumerPort], timeout: float, /) -> int:
    """The position of the port with the oldest result, or a negative number such as HUNG_UP."""
