"""Many threads in the extension at once. On free-threaded Python nothing else holds them back."""

import sysconfig

from support.processes import run, script


def test_loaders_on_many_threads_while_samples_change(tmp_path):
    source = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        rows = [[torch.full((64,), float(n)), {"n": n}] for n in range(64)]
        indices, stop = list(range(1000, 1064)), threading.Event()
        table = torch.utils.data.Subset(torch.arange(2000.0) - 1000, indices)
        cached = shmloader.CachedDataset(Computed(64, filled), 1 << 30)

        def replace_with_equals():
            while not stop.is_set():
                for n, row in enumerate(rows):
                    row[0], row[1]["n"], indices[n] = row[0].clone(), n, 1000 + n

        def first_column(loader):
            batches = [batch[0] if type(batch) is list else batch for batch in loader]
            loader.stats()
            return torch.cat(batches).reshape(64, -1)[:, 0].tolist()

        loaders = [DataLoader(data, 8) for data in (rows, rows, table, table, cached)]
        loaders += [DataLoader(cached, 8, fetch_concurrency=4)]
        loaders += [DataLoader(cached, 8, num_workers=1, persistent_workers=True) for _ in "ab"]
        for loader in loaders:
            list(loader)
        with ThreadPoolExecutor(len(loaders) + 1) as threads:
            changes = threads.submit(replace_with_equals)
            try:
                for _ in range(30):
                    assert [*threads.map(first_column, loaders)] == [[*range(64)]] * len(loaders)
            finally:
                stop.set()
            changes.result()
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert run(script(tmp_path, source)).stdout == f"{has_gil}\n"
