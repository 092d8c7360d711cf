import collections
import gc
import itertools
import multiprocessing
import resource
import signal

import hypothesis
import pytest
import torch

from shmloader._base import MAY_PATCH

pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "thorough",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "quick", hypothesis.settings.get_profile("thorough"), max_examples=10
)
hypothesis.settings.load_profile("quick")

# Under nohup and in a background job these start out ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
# Many tests crash a worker on purpose, and each core file would be as large as torch.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# A fork of a process that has used OpenMP's threads hangs when it uses them too.
torch.set_num_threads(1)
# Stock, the oracle, takes lambdas only under fork. Tests of other start methods name them.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_forkserver_preload(["torch", "shmloader"])


def pytest_itemcollected(item):
    """Each of these starts interpreters that import torch. test_spawn.py marks its own."""
    values = getattr(item, "callspec", None) and item.callspec.params.values()
    methods = {value for value in values or () if isinstance(value, str)}
    if "forkserver" in methods or ("spawn" in methods and item.path.name != "test_spawn.py"):
        item.add_marker("long")


def covering(cases, strength):
    """The positions of few cases that hold each combination of `strength` parameter values.

    A case maps the parameters' names to their values. The choice is the same in each process.
    """
    values = [[(name, id(value)) for name, value in case.items()] for case in cases]
    combinations = [set(itertools.combinations(each, strength)) for each in values]
    missing, uses, chosen = set().union(*combinations), collections.Counter(), set()

    def merit(position):
        return len(combinations[position] & missing), -sum(uses[each] for each in values[position])

    while missing:
        best = max(range(len(cases)), key=merit)
        chosen.add(best)
        missing -= combinations[best]
        uses.update(values[best])
    return chosen


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    matrices = collections.defaultdict(list)
    for item in items:
        for marker, strength in (("each_value", 1), ("pairwise", 2)):
            if item.get_closest_marker(marker):
                matrices[item.function, strength].append(item)
    for (_, strength), cases in matrices.items():
        chosen = covering([case.callspec.params for case in cases], strength)
        for position, case in enumerate(cases):
            if position not in chosen:
                case.add_marker("release")


def pytest_collection_finish():
    """Many tests collect garbage, which would walk all of torch each time."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("patches") and not MAY_PATCH:
        pytest.skip("SHMLOADER_PATCH=0")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if multiprocessing.active_children():
        gc.collect()
    assert not multiprocessing.active_children()


@pytest.fixture(params=["memfd", "posix"])
def transport(request, monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "posix" if request.param == "posix" else "")
    return request.param


@pytest.fixture(params=["no workers", "fork", "forkserver", "spawn"])
def any_workers(request):
    """Arguments for each way of loading."""
    if request.param == "no workers":
        return {}
    return {"num_workers": 2, "multiprocessing_context": request.param}
