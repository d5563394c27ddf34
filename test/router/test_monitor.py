"""The periodic line in the log."""

from collections import Counter

import pytest

from sglang_nebula.router.monitor import summarize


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
    assert f"acceptance {shown}," in summarize(status(), pipeline, 10)
