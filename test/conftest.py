import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from sglang_nebula.cluster.on_ray.node import private_settings

# Triton reads this when it is first imported. Servers that tests start do not inherit it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Ray reads these as it is imported. No test may find a cluster that it has not started.
os.environ.update(private_settings(), RAY_ADDRESS="local")

pytest.register_assert_rewrite("support")

# Every run tries the same examples, and none fails for being slow on a busy machine.
settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:300", help="FIRST:END, of the fault simulation")
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes each")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit all of SGLang and torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("needs --long")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from support.models import Models

    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    from support.heads import Heads

    return Heads(tmp_path_factory.mktemp("heads"))


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    from support.families import Families

    return Families(tmp_path_factory.mktemp("families"))


@pytest.fixture(autouse=True)
def same_tensors_in_every_run():
    torch.manual_seed(1)
