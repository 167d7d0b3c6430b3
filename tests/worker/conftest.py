import gc
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest

from gpubench.backends import list_devices
from gpubench.messages import Job, Open
from gpubench.model import Case
from gpubench.worker.runner import CaseRunner
from tests.workers import require, require_backends


@pytest.fixture(autouse=True)
def _frozen_objects():
    """As in a worker. The collection after each case would otherwise walk every test's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on_cpu():
    """Runs an op object on NumPy, in this process."""
    runner = CaseRunner(Open(list_devices("cpu")[0]))

    def run(op, shape, dtype="float32", impl="library", thorough=False, **params):
        case = Case(op.name, "cpu", impl, dtype, shape, tuple(sorted(params.items())))
        return runner.run(Job(case, 600, 0.002, thorough=thorough), op).result

    run.runner = runner
    return run


@pytest.fixture
def torch():
    require("torch", find_spec("torch"), "PyTorch is not installed")
    return import_module("torch")


@cache
def _runner_for(backend):
    return CaseRunner(Open(list_devices(backend)[0]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_torch(request, torch):
    """Runs an op with a PyTorch reference in this process, on each backend that has tensors."""
    require_backends(backend := request.param)
    runner = _runner_for(backend)

    def run(op, shape, dtype="float32", impl="library", thorough=False, sources=(), **params):
        case = Case(op.name, backend, impl, dtype, shape, tuple(sorted(params.items())), *sources)
        return runner.run(Job(case, 600, 0.002, thorough=thorough), op).result

    run.backend = backend
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # its idle threads spin, which is slow beside other tests
    yield run
    torch.set_num_threads(threads)
