"""Loads with shmloader and trains with TensorFlow, on sequences that are padded for each batch."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from torch.utils.data import Dataset

import shmloader

Sample = tuple[np.ndarray, np.float32]


class Sequences(Dataset[Sample]):
    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng(index)
        steps = rng.random((rng.integers(5, 50), 3), dtype=np.float32) - 0.5
        return steps, steps[:, 0].sum()


def pad(samples: list[Sample]) -> list[np.ndarray]:
    longest = max(len(steps) for steps, _ in samples)
    padded = [(np.pad(steps, [(0, longest - len(steps)), (0, 0)]), y) for steps, y in samples]
    return shmloader.numpy_collate(padded)


def main() -> None:
    loader = shmloader.DataLoader(Sequences(), 32, shuffle=True, num_workers=2, collate_fn=pad)
    dataset = shmloader.to_tf_dataset(loader, output_signature="dynamic")
    weights = tf.Variable(tf.zeros(3))
    for epoch in range(3):
        for steps, targets in dataset:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.reduce_sum(steps * weights, (1, 2)) - targets) ** 2)
            weights.assign_sub(0.05 * tape.gradient(loss, weights))
        print(f"epoch {epoch}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
