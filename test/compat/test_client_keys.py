"""A target tells the relay whose output each row is, although SGLang names a request only by its `rid`."""

from types import SimpleNamespace
from unittest.mock import Mock

from sglang_nebula.compat import scheduler as scheduler_module
from sglang_nebula.compat.reply import Reply
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import Grant, HostKv, Lease
from sglang_nebula.protocol.routes import ROUTER
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.streams import Output
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.target.target import Target
from sglang_nebula.worker.ranks import OneRank
from sglang_nebula.worker.services import Services
from support.specs import ready


class Scheduler(scheduler_module.TargetScheduler):
    """It has no model. Every request has the same `rid`, and comes from an HTTP process of its own."""

    def __init__(self):
        self.replies, self._outputs = [], []
        self.init_ipc_channels(None)

    def open(self, request, lease, on_made):
        reply = Reply.__new__(Reply)
        reply.request, reply.row, reply.rid, reply.http_worker_ipc = request, 0, "same", f"process-{lease.request}"
        reply.grammar = None
        self.replies.append(reply)
        on_made(reply)

    def send(self, replies):
        columns = {"rids": [each.rid for each in replies], "http_worker_ipcs": [r.http_worker_ipc for r in replies]}
        self.ipc_channels.send_to_detokenizer.send_output(SimpleNamespace(**columns))


def test_two_http_processes_may_use_one_rid(monkeypatch):
    monkeypatch.setattr(scheduler_module, "encode_outputs", lambda outputs: b"")
    scheduler, mailbox = Scheduler(), Mock()
    services = Services(ready(TARGET), Mock(), mailbox, Mock(), OneRank(), Usage("target", TARGET))
    target = Target(scheduler, Mock(), services, Policy())
    about = pack([7]), 9, Sampling(prompt_length=1), HostKv([], 0), None, b"", ""
    target.receive(ROUTER, Grant([Lease(1, 11, *about), Lease(2, 22, *about)]), 0.0)
    for first in range(2):  # one ends, and the other goes on
        scheduler.send(scheduler.replies[first:])
        scheduler.replies[first].finished_reason = "length"
        target.validated(scheduler.replies[first])
    sent = [call.args[1] for call in mailbox.send.call_args_list]
    assert [each.requests for each in sent if isinstance(each, Output)] == [[11, 22], [22]]
