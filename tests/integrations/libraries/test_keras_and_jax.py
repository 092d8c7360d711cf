import jax
import numpy as np
import pytest

from shmloader import DataLoader, numpy_collate
from support.datasets import Computed, filled, is_filled
from support.processes import run, script
from support.training import WIDTH, ours_and_stock, regression

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_fits_evaluates_and_predicts_on_tensors_and_arrays(tmp_path, backend):
    source = """
        import keras
        from support.training import WIDTH, ours_and_stock, regression
        from support.training import leave_out_stocks_sigchld_handler
        leave_out_stocks_sigchld_handler()
        def own_collate(samples):
            return tuple(np.stack(column) for column in zip(*samples))
        def train(cls, collate=None, wrap=lambda loader: loader):
            keras.utils.set_random_seed(0)
            torch.manual_seed(0)
            model = keras.Sequential([keras.Input([WIDTH]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            loader = cls(regression(), 4, shuffle=True, num_workers=2, collate_fn=collate)
            history = model.fit(wrap(loader), epochs=3, shuffle=False, verbose=0).history
            loss = model.evaluate(wrap(loader), verbose=0)
            predicted = model.predict(wrap(loader), verbose=0).tolist()
            assert collate is None or type(next(iter(loader))[0]) is np.ndarray
            return *history["loss"], loss, predicted
        ours, stock = ours_and_stock(train)
        print(ours == stock, len(set(ours[:4])), len(ours[4]))
        for collate in (shmloader.numpy_collate, own_collate):
            print(train(DataLoader, collate) == stock)
        ours, stock = ours_and_stock(lambda cls: train(cls, own_collate, shmloader.to_tf_dataset))
        print(ours == stock)
    """
    out = run(script(tmp_path, source), KERAS_BACKEND=backend).stdout
    assert out == "True 4 24\n" + "True\n" * 3


def test_keras_shards_our_loader_and_keeps_its_pool_and_options(tmp_path):
    source = """
        import keras
        from keras.src.trainers.data_adapters import get_data_adapter
        from support.proof import in_our_worker
        class TwoHosts(keras.distribution.DataParallel):
            num_data_shards, data_shard_id = 2, 1
        keras.distribution.set_distribution(TwoHosts())
        load = lambda index: (index, in_our_worker() and shmloader.get_batch_info().param)
        loader = DataLoader(Computed(8, load), 8, num_workers=1, batch_param_fn=lambda _: 7)
        stock = torch.utils.data.DataLoader(Computed(8, lambda index: (index, 7)), 8)
        ours, stocks = ([*get_data_adapter(each).get_numpy_iterator()] for each in (loader, stock))
        print(np.array_equal(ours, stocks))
    """
    assert run(script(tmp_path, source), KERAS_BACKEND="jax").stdout == "True\n"


def test_without_patches_sharding_that_would_drop_an_option_is_refused(tmp_path):
    source = """
        import keras
        from keras.src.trainers.data_adapters import get_data_adapter
        class TwoHosts(keras.distribution.DataParallel):
            num_data_shards, data_shard_id = 2, 1
        keras.distribution.set_distribution(TwoHosts())
        stock = get_data_adapter(torch.utils.data.DataLoader(range(8)))
        print(len(list(stock.get_numpy_iterator())))
        DataLoader(range(8))
        try:
            DataLoader(range(8), batch_seed=0)
        except RuntimeError as error:
            print(error)
    """
    result = run(script(tmp_path, source), KERAS_BACKEND="jax", SHMLOADER_PATCH="0")
    stocks_batches, _, refusal = result.stdout.partition("\n")
    if stocks_batches == "8":  # An older Keras does not shard a torch loader.
        assert not refusal
    else:
        assert "auto_shard_dataset=False" in refusal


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
