"""Whole servers that are killed, started again and run side by side. Each test takes minutes."""

import contextlib
import os
import signal

import psutil
import pytest

from support.leftovers import Holdings
from support.models import assert_target_chose, small_prompt
from support.server import LAUNCH_SERVER, launch, nebula_flags, wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def flags(models):
    return [*nebula_flags(models.small, models.small_draft, 1, 1), "--enable-metrics"]


def assert_serves(models, server):
    assert_target_chose(models.small, small_prompt(9), server.generate(small_prompt(9))["output_ids"])


def test_a_killed_server_starts_again_on_its_port_and_its_neighbour_notices_nothing(models, flags):
    with launch(*flags, command=LAUNCH_SERVER) as neighbour:
        with launch(*flags, command=LAUNCH_SERVER) as first:
            assert_serves(models, first)
            holdings = Holdings(first)
            os.killpg(first.process.pid, signal.SIGKILL)
            holdings.assert_gone()
        with launch(*flags, command=LAUNCH_SERVER, port=first.port) as second:
            assert_serves(models, second)
            assert_serves(models, neighbour)


def test_a_launcher_that_is_killed_while_its_children_import_leaves_nothing(flags):
    with launch(*flags, command=LAUNCH_SERVER, until="server_args=") as server:
        # The router, the detokenizer, and multiprocessing's resource tracker.
        wait_for(lambda: len(psutil.Process(server.process.pid).children()) >= 3)
        holdings = Holdings(server)
        server.process.kill()
        holdings.assert_gone(timeout_s=120)


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "was ended"), (signal.SIGSTOP, "did not load, and made no progress for 30 s")],
)
def test_a_worker_that_is_killed_or_frozen_during_the_launch_ends_it(flags, number, message):
    def loading():
        children = psutil.Process(server.process.pid).children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):  # a worker's first parent lives only for a moment
            return [each for each in children if each.name().startswith("sglang::nebula_d")]
        return []

    with launch(*flags, "--nebula-start-timeout", 30, command=LAUNCH_SERVER, until="server_args=") as server:
        (worker,) = wait_for(loading, 200)
        worker.suspend()
        holdings = Holdings(server)
        worker.send_signal(number)
        assert server.process.wait(90) != 0
        assert f"worker draft-0 {message}" in server.log()
        holdings.assert_gone()
