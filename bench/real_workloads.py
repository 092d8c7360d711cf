"""Datasets whose time goes into `__getitem__`: waiting for storage, or decoding files."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import http.client
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

REMOTE_BYTES = 12 * 1024
_WAITS_S = np.random.default_rng(0).lognormal(np.log(0.008), 0.7, 65_536).tolist()
_NOISE = np.random.default_rng(0).bytes(REMOTE_BYTES + 4096)


def _contents(index: int) -> bytes:
    return _NOISE[index % 4096 :][:REMOTE_BYTES]


def _as_sample(contents: bytes) -> tuple[np.ndarray]:
    return (np.frombuffer(bytearray(contents), np.uint8),)


class Sleeping(Dataset[Any]):
    def __getitem__(self, index: int) -> Any:
        time.sleep(_WAITS_S[index % len(_WAITS_S)])
        return _as_sample(_contents(index))


@functools.cache
def _connection(port: int, pid: int, thread: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=30)


class OverHttp(Dataset[Any]):
    """Each thread keeps a connection open."""

    def __init__(self, port: int) -> None:
        self.port = port

    def __getitem__(self, index: int) -> Any:
        connection = _connection(self.port, os.getpid(), threading.get_ident())
        connection.request("GET", f"/{index}")
        return _as_sample(connection.getresponse().read())


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with (
        contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        contextlib.closing(writer),
    ):
        while request := await reader.readuntil(b"\r\n\r\n"):
            index = int(request.split()[1][1:])
            await asyncio.sleep(_WAITS_S[index % len(_WAITS_S)])
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % REMOTE_BYTES
            writer.write(head + _contents(index))


@contextlib.contextmanager
def http_server() -> Iterator[int]:
    """Serves the remote samples from a process of its own, and gives the port."""

    async def serve() -> None:
        await (await asyncio.start_server(_answer, sock=listener, backlog=1024)).serve_forever()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
        server.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.kill()
            server.join()


class Files(Dataset[Any]):
    """Reads a file, and then applies the random part, unless that is left to a cache."""

    def __init__(self, paths: list[Path], read: Any, transform: Any) -> None:
        self.paths, self.read, self.transform = paths, read, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        sample = self.read(self.paths[index]), index
        return self.transform(sample) if self.transform else sample


class Arrays(Dataset[Any]):
    """Makes a PIL image of each, as torchvision's CIFAR10 and MNIST do."""

    def __init__(self, shape: tuple[int, ...], transform: Any) -> None:
        self.pixels = np.random.default_rng(0).integers(256, size=(8192, *shape), dtype=np.uint8)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def photos(folder: Path) -> Files:
    rng, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(1024)]
    for path in paths[:32]:
        coarse = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((500, 375), Image.Resampling.BICUBIC))
        grainy = (smooth + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(path, quality=90)
    for number, path in enumerate(paths[32:]):
        path.write_bytes(paths[number % 32].read_bytes())

    def crop(sample: tuple[Image.Image, int]) -> tuple[torch.Tensor, int]:
        left, top = np.random.randint(277), np.random.randint(152)
        pixels = torch.from_numpy(np.array(sample[0].crop((left, top, left + 224, top + 224))))
        image = pixels.permute(2, 0, 1).contiguous().float().div(255)
        return image.sub_(_MEAN).div_(_DEVIATION), sample[1]

    return Files(paths, lambda path: Image.open(path).convert("RGB"), crop)


def volumes(folder: Path) -> Files:
    rng, paths = np.random.default_rng(0), [folder / f"{number}.npz" for number in range(96)]
    for path in paths[:4]:
        np.savez_compressed(path, voxels=rng.normal(0, 100, (128, 128, 128)).astype(np.int16))
    for number, path in enumerate(paths[4:]):
        path.write_bytes(paths[number % 4].read_bytes())

    def crop(sample: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
        x, y, z = np.random.randint(65, size=3)
        return sample[0][x : x + 64, y : y + 64, z : z + 64].copy(), sample[1]

    return Files(paths, lambda path: np.load(path)["voxels"], crop)
