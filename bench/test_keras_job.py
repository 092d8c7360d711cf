"""A whole TensorFlow job: `records-numpy` through tf.data into a small Keras model."""

from __future__ import annotations

import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import pytest

import shmloader
from bench.compare import OURS, STOCK, InTurns
from bench.loaders import Job, like_torch
from bench.report import Report
from bench.workloads import WORKLOADS

# TensorFlow is imported only in each run's own process, because it does not survive a fork.
pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="run `make bench-keras`"
)

BATCHES = 128
CLASSES = 10


def classifier(record: dict[str, Any]) -> Any:
    """It reads every field: ids are embedded, and each field is averaged over its positions."""
    import keras

    inputs = {
        key: keras.Input(value.shape, dtype=value.dtype.name) for key, value in record.items()
    }
    pooled = []
    for key, field in inputs.items():
        if record[key].dtype.kind == "i":
            field = keras.layers.Embedding(1000, 4)(keras.layers.Flatten()(field))
        pooled.append(keras.layers.GlobalAveragePooling1D()(field))
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(pooled))
    model = keras.Model(inputs, keras.layers.Dense(CLASSES, "softmax")(hidden))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def ours(job: Job) -> Any:
    return shmloader.to_tf_dataset(like_torch(OURS, job))


def stock(job: Job) -> Any:
    import tensorflow as tf

    loader = like_torch(STOCK, job)
    signature = {
        key: tf.TensorSpec([None, *value.shape], value.dtype)
        for key, value in job.dataset[0].items()
    }
    batches = tf.data.Dataset.from_generator(lambda: iter(loader), output_signature=signature)
    return batches.apply(tf.data.experimental.assert_cardinality(len(loader)))


def no_loader(job: Job) -> Any:
    """One batch that TensorFlow already holds, again and again."""
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(job.load(job.index_batches[0])).repeat(BATCHES)


def train(job: Job, source: Callable[[Job], Any]) -> tuple[float, float]:
    """The seconds and the loss of an epoch, with its workers' start. Tracing is done before."""
    os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")
    import keras

    keras.utils.set_random_seed(0)
    model = classifier(job.dataset[0])
    batches = source(job).map(lambda batch: (batch, batch["ids0"][:, 0] % CLASSES)).prefetch(2)
    model.fit(batches.take(2), shuffle=False, verbose=0)
    model.fit(batches.take(2), shuffle=False, verbose=0)
    began = time.perf_counter()
    history = model.fit(batches, shuffle=False, verbose=0).history
    seconds = time.perf_counter() - began
    assert int(model.optimizer.iterations) == 4 + BATCHES
    return seconds, history["loss"][0]


SOURCES = {"shmloader": ours, "stock behind from_generator": stock, "no loader": no_loader}
TARGET = 5


def test_the_job(in_turns: InTurns, report: Report) -> None:
    workload = next(each for each in WORKLOADS if each.name == "records-numpy")
    dataset = workload.dataset()
    job = Job(dataset, workload.index_batches(dataset, BATCHES), workload.collate_fn)
    results = in_turns(
        {name: functools.partial(train, job, each) for name, each in SOURCES.items()}
    )
    our_losses, stocks_losses, _ = ([loss for _, loss in runs] for runs in results.values())
    assert our_losses == stocks_losses
    times = {name: sorted(seconds for seconds, _ in runs) for name, runs in results.items()}
    stocks_s = statistics.median(times["stock behind from_generator"])
    header = "A Keras epoch on records-numpy", "s", "Spread", "Times stock", f"Target {TARGET}"
    for name, seconds in times.items():
        ratio = stocks_s / statistics.median(seconds)
        outcome = ("met" if ratio >= TARGET else "MISSED") * (name == "shmloader")
        spread = f"{seconds[0]:.2f} to {seconds[-1]:.2f}"
        report.row(
            header, name, f"{statistics.median(seconds):.2f}", spread, f"{ratio:.1f}", outcome
        )
