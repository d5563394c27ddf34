import os

import pytest
import torch

# Triton reads this when it is first imported. Servers that tests start do not inherit it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process takes all tests that need a server or a GPU, in turn. Another runs the rest beside it."""
    for item in items:
        is_heavy = item.path.parent.name == "serving" or item.get_closest_marker("gpu")
        item.add_marker(pytest.mark.xdist_group("servers" if is_heavy else "rest"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from support.models import Models

    return Models(tmp_path_factory.mktemp("models"))
