import queue
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch

from shmloader import DataLoader, StatefulDataLoader, get_batch_info, numpy_collate, to_tf_dataset
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Sharded, draws, filled, is_filled
from support.processes import is_in_ring, region_of, run
from support.training import WIDTH, ours_and_stock, regression


def test_a_gradient_tape_loop():
    def train(cls):
        loader = cls(regression(), 4, shuffle=True, num_workers=2, collate_fn=numpy_collate)
        dataset = to_tf_dataset(loader) if cls is DataLoader else loader
        weights, losses = tf.Variable(tf.zeros((WIDTH, 1))), []
        for features, targets in (batch for _ in range(3) for batch in dataset):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.matmul(features, weights) - targets) ** 2)
            weights.assign_sub(0.1 * tape.gradient(loss, weights))
            losses.append(float(loss))
        return losses

    ours, stock = ours_and_stock(train)
    assert ours == stock
    assert len(ours) == 18


@pytest.mark.parametrize("collate", [None, numpy_collate])
def test_the_inferred_signature_and_cardinality(collate):
    dataset = Computed(5, lambda i: {"x": (np.ones((2, 3), np.float32), i), "name": str(i)})
    converted = to_tf_dataset(DataLoader(dataset, 2, collate_fn=collate))
    assert converted.element_spec == {
        "x": (tf.TensorSpec([None, 2, 3], tf.float32), tf.TensorSpec([None], tf.int64)),
        "name": tf.TensorSpec([None], tf.string),
    }
    assert converted.cardinality() == 3
    assert [batch["name"].numpy().tolist() for batch in converted][-1] == [b"4"]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("kind", ["map", "stream"])
def test_inferring_loses_no_batch_and_changes_no_stream(kind, options):
    def make():
        seed_everything(0)
        rng = random.Random(0)
        cls, shuffle = (Computed, True) if kind == "map" else (Sharded, None)
        dataset = cls(9, lambda index: (*draws(index), dataset.rng.random()))
        dataset.rng = rng
        return DataLoader(dataset, 2, shuffle, collate_fn=numpy_collate, **options)

    loader = make()
    want = [tuple(batch) for _ in range(2) for batch in loader], random_streams()
    loader, before = make(), random_streams()
    dataset = to_tf_dataset(loader)
    assert random_streams() == before
    assert_same(
        ([b for _ in range(2) for b in dataset.as_numpy_iterator()], random_streams()), want
    )
    loader.close()


def test_what_can_be_read_only_once_loses_nothing():
    class Draining(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(source.get, None)

    source = queue.Queue()
    for item in (1, 2, 3, None):
        source.put(item)
    once = DataLoader(range(4), sampler=(index for index in (1, 2, 3)))
    for loader in (DataLoader(Draining()), once):
        assert [int(batch[0]) for batch in to_tf_dataset(loader)] == [1, 2, 3]


def test_a_padded_dimension_says_how_to_pass_a_signature():
    loader = DataLoader(Computed(3, lambda index: {"ids": np.zeros(index + 1)}))
    with pytest.raises(
        tf.errors.OpError, match=r"(?s)batch\['ids'\] is float64 \[1, 2\].*output_signature"
    ):
        list(to_tf_dataset(loader))
    for signature in ("dynamic", {"ids": tf.TensorSpec([1, None], tf.float32)}):
        assert [batch["ids"].shape[1] for batch in to_tf_dataset(loader, signature)] == [1, 2, 3]


def test_a_list_of_numbers_is_one_column():
    dataset = to_tf_dataset(DataLoader(range(3), 2, collate_fn=lambda rows: {"ids": rows}))
    assert [batch["ids"].numpy().tolist() for batch in dataset] == [[0, 1], [2]]


def test_an_epoch_that_is_set_later_counts_for_a_stream():
    loader = DataLoader(Sharded(2, lambda _: get_batch_info().epoch))
    dataset = to_tf_dataset(loader)
    loader.set_epoch(5)
    assert [int(batch[0]) for batch in dataset] == [5, 5]


def test_a_resumed_loader_has_a_short_first_epoch():
    next(iter(loader := StatefulDataLoader(range(3))))
    loader.load_state_dict(loader.state_dict())
    dataset = to_tf_dataset(loader)
    assert [int(batch[0]) for _ in range(2) for batch in dataset] == [1, 2, 0, 1, 2]


def test_aliased_arrays_stay_right_while_the_ring_turns_over():
    loader = DataLoader(Computed(400, filled), 2, num_workers=2, collate_fn=numpy_collate)
    dataset = to_tf_dataset(loader).prefetch(4)
    kept = [(n, batch) for _ in range(2) for n, batch in enumerate(dataset) if n % 9 == 0]
    assert all(is_filled(batch.numpy(), n) for n, batch in kept)


def test_the_example():
    example = Path(__file__).parents[3] / "examples" / "tensorflow_training.py"
    losses = [
        float(line.split()[-1]) for line in run([sys.executable, example]).stdout.splitlines()
    ]
    assert len(losses) == 3
    assert losses[-1] < 0.01


def test_tensorflow_reads_a_batch_where_the_worker_wrote_it():
    loader = DataLoader(Computed(8, filled), 2, num_workers=2, collate_fn=numpy_collate)
    for batch in to_tf_dataset(loader).prefetch(2):
        assert is_in_ring(region_of(np.asarray(memoryview(batch)).ctypes.data))
