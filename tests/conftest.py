import contextlib

import pytest
import torch
from ranks import Ranks

from mooncake import _build


def pytest_collection_modifyitems(items):
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no GPU"))


@pytest.fixture(scope="session", autouse=True)
def compiled_shim():
    """Keeps the first compilation out of the time that ranks wait for each other."""
    return _build.build_shim()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_ranks():
    """Gives the Ranks of a size and device, which last until a test fails in them."""
    made = {}
    with contextlib.ExitStack() as stack:

        def get(size, device):
            if (size, device) not in made or not made[size, device].alive():
                made[size, device] = stack.enter_context(contextlib.closing(Ranks(size, device)))
            return made[size, device]

        yield get
