import pytest

from tests import workers


def pytest_generate_tests(metafunc):
    """A test that takes `device`, `checker` or `timer` runs on every device found."""
    if "device" in metafunc.fixturenames and not _parametrizes_device(metafunc):
        marker = metafunc.definition.get_closest_marker("backends")
        params = workers.device_params(*([marker.args] if marker else []))
        metafunc.parametrize("device", params, indirect=True)


def _parametrizes_device(metafunc):
    return any("device" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


@pytest.fixture
def device(request):
    return workers.found(request.param)


@pytest.fixture(scope="session")
def _workers():
    opened = {}
    yield opened
    for worker in opened.values():
        worker.close()


@pytest.fixture
def checker(device, _workers):
    """A worker that checks cases and does not time them."""
    return _workers.setdefault((device, False), workers.Worker(device, timed=False))


@pytest.fixture
def timer(device, _workers):
    return _workers.setdefault((device, True), workers.Worker(device, timed=True))
