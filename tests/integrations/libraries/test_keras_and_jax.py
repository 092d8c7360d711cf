import jax
import numpy as np
import pytest

from shmloader import DataLoader, numpy_collate
from support.datasets import Computed, filled, is_filled
from support.processes import run, script
from support.training import WIDTH, ours_and_stock, regression

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_fit(tmp_path, backend):
    source = """
        import keras
        from support.training import WIDTH, ours_and_stock, regression
        from support.training import leave_out_stocks_sigchld_handler
        leave_out_stocks_sigchld_handler()
        def train(cls, collate):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            loader = cls(regression(), 4, shuffle=True, num_workers=2, collate_fn=collate)
            if collate:  # Keras takes only tensors from a torch loader.
                loader = shmloader.to_tf_dataset(loader)
            return model.fit(loader, epochs=3, shuffle=False, verbose=0).history["loss"]
        for collate in (None, shmloader.numpy_collate):
            ours, stock = ours_and_stock(lambda cls: train(cls, collate))
            print(ours == stock, len(set(ours)))
    """
    assert run(script(tmp_path, source), KERAS_BACKEND=backend).stdout == "True 3\n" * 2


def test_a_jax_loop():
    step = jax.jit(jax.value_and_grad(lambda weights, x, y: ((x @ weights - y) ** 2).mean()))

    def train(cls):
        loader = cls(regression(), 4, shuffle=True, num_workers=2, collate_fn=numpy_collate)
        weights, losses = jax.numpy.zeros((WIDTH, 1)), []
        for batch in (batch for _ in range(2) for batch in loader):
            loss, gradient = step(weights, *jax.device_put(batch))
            weights -= 0.1 * gradient
            losses.append(float(loss))
        return losses

    ours, stock = ours_and_stock(train)
    assert ours == stock
    assert len(ours) == 12


def test_arrays_that_jax_aliases_stay_right():
    loader = DataLoader(Computed(400, filled), 2, num_workers=2, collate_fn=numpy_collate)
    kept = []
    for number, batch in (pair for _ in range(2) for pair in enumerate(loader)):
        on_device = jax.device_put(batch)
        assert on_device.unsafe_buffer_pointer() == batch.ctypes.data
        kept += [(number, on_device)] * (number % 9 == 0)
    assert all(is_filled(np.array(batch), number) for number, batch in kept)
