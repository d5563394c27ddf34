"""What the first node of a pipeline tells the others."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sglang_nebula.cluster.hub import Address
from sglang_nebula.cluster.sockets import Connection
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import Nodes
from sglang_nebula.protocol.workers import Endpoint
from sglang_nebula.spexis import nodes
from sglang_nebula.spexis.nodes import FirstNode, Generation, Order, Report, SpreadWorker
from sglang_nebula.tools.sweep.servers import free_port
from support.server import wait_for

SETTINGS = {"--page-size": "16"}


@pytest.fixture
def deployment():
    return SimpleNamespace(nodes=Nodes(2, 0, "127.0.0.1", free_port(), SETTINGS))


@pytest.fixture
def refusal_for(deployment):
    first = FirstNode(deployment, None)

    def refusal_for(name, settings):
        node = Connection(Endpoint(f"tcp://{deployment.nodes.address}"), name, Order)
        node.send(Report(1, settings))
        (order,) = wait_for(lambda: first.answer() or list(node.receive()))
        node.close()
        return order.refusal

    yield refusal_for
    first.close()


def test_a_node_with_other_settings_is_told_all_of_them(refusal_for, monkeypatch):
    monkeypatch.setattr(nodes, "_VACANT_AFTER_S", math.inf)
    assert refusal_for("a", {"--schedule-policy": "lpm"}) == (
        "--page-size is unset on node 1 but 16 on node 0; --schedule-policy is lpm on node 1 but unset on node 0"
    )
    assert refusal_for("b", SETTINGS) is None
    assert refusal_for("c", SETTINGS) == "another server has --node-rank 1"


def test_an_address_that_is_in_use_is_named(deployment, refusal_for):
    with pytest.raises(LaunchError, match=r"cannot listen on --dist-init-addr 127\.0\.0\.1"):
        FirstNode(deployment, None)


def test_a_silent_nodes_place_goes_to_its_next_server_and_the_stages_start_again(deployment, monkeypatch):
    monkeypatch.setattr(nodes, "_VACANT_AFTER_S", 0.0)
    first, local = FirstNode(deployment, None), Mock()
    generation = Generation(Address("ipc://hub", "target-0", 1), "", {}, 64, 8)
    first._worker = SpreadWorker(generation, local)

    def order_for(name):
        node = Connection(Endpoint(f"tcp://{deployment.nodes.address}"), name, Order)
        node.send(Report(1, SETTINGS, generation=1))
        (order,) = wait_for(lambda: first.answer() or list(node.receive()))
        node.close()
        return order

    assert (order_for("old"), local.kill.called) == (Order(generation), False)
    assert (order_for("new"), local.kill.called) == (Order(), True)
    first.close()
