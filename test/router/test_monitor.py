"""The periodic line in the log."""

from collections import Counter

import pytest

from sglang_nebula.router.monitor import summarize
from sglang_nebula.spexis import summary


def status(scheduler=(), pipeline=()):
    return {
        "workers": [],
        "kv": Counter(),
        "scheduler": Counter(dict(scheduler, pool_depths={})),
        "pipeline": Counter(dict(pipeline)),
    }


@pytest.mark.parametrize(("accepted", "rejected", "shown"), [(3, 1, "75%"), (0, 4, "0%"), (0, 0, "n/a")])
def test_acceptance_tells_wrong_speculation_from_none(accepted, rejected, shown):
    pools = status(scheduler={"rounds": 9, "accepted": accepted, "proposed": accepted + rejected})
    pipeline = status(pipeline={"steps": 9, "accepted": accepted, "rejected": rejected})
    assert f"acceptance {shown};" in summarize(status(), pools, 10)
    assert f"acceptance {shown}," in summary.summarize(status(), pipeline, 10)


def test_a_drafter_inside_a_target_counts_as_one_of_the_drafters():
    def with_worker(scale):
        def work(busy_s, batches):
            counts = {"busy_seconds": busy_s, "batches": batches, "batched_requests": 12, "exposed_kv_wait_seconds": 0}
            return {name: scale * value for name, value in counts.items()}

        worker = {"id": "target-0", "role": "target", "state": "ready", "drafter": work(2, 3)} | work(7, 6)
        return status() | {"workers": [worker], "scheduler": Counter(pool_depths={"draft": 0, "target": 0})}

    line = summarize(with_worker(1), with_worker(2), 10)
    assert "drafts 1/1 ready, busy 20%, batch 4.0" in line
    assert "targets 1/1 ready, busy 70%, batch 2.0" in line
