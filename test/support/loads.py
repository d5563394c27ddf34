"""Loads for a real server, with checks that they made its pools work as pools."""

import contextlib

from support.server import TIMEOUT_S, concurrently, wait_for


def serve_load(server, prompts, new_tokens, stagger_s):
    """Serve greedy requests of unequal lengths at once. They must speculate, regroup and reach every worker."""
    before = server.status()
    replies = concurrently(
        lambda index: server.generate(prompts[index], new_tokens - 3 * (index % 4), ignore_eos=True),
        range(len(prompts)),
        stagger_s,
    )
    after = server.status()
    rounds = sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)
    assert sum(len(reply["output_ids"]) - 1 for reply in replies) / rounds > 2
    assert all(reply["meta_info"]["spec_accept_length"] >= 1 for reply in replies)
    assert all(new["batches"] > old["batches"] for old, new in zip(before["workers"], after["workers"], strict=True))
    assert after["scheduler"]["regrouped_batches"] > before["scheduler"]["regrouped_batches"]
    server.wait_until_idle()
    return replies


@contextlib.contextmanager
def migrating(server, at_least=1):
    """Requests must change workers within this block, and KV must be restored.

    Load alone ensures that only where it is uneven: equal workers that take turns may each keep their own requests.
    """
    before = server.status()["kv"]
    yield
    after = server.status()["kv"]
    assert after["migrations"] - before["migrations"] >= at_least
    assert after["restored_bytes"] > before["restored_bytes"]


def serve_across_a_handover(server, prompts, new_tokens):
    """Start greedy requests on one of two targets and drain it, so each must move. Returns their tokens."""

    def targets():
        return {each["id"]: each["state"] for each in server.status()["workers"] if each["role"] == "target"}

    def drain(name):
        assert server.delete(f"/nebula/workers/{name}").status_code == 202
        wait_for(lambda: name not in targets())

    def add():
        name = server.post("/nebula/workers", {"role": "target"}).json()["id"]
        wait_for(lambda: targets()[name] == "ready", TIMEOUT_S)

    first, second = targets()
    drain(second)
    assert server.post("/flush_cache").status_code == 200  # a cached prefix would be restored too
    streams = [server.stream(prompt, new_tokens, ignore_eos=True) for prompt in prompts]
    with migrating(server, at_least=len(prompts)):
        concurrently(next, streams)
        server.post("/pause_generation", {"mode": "in_place"})
        try:
            add()
            drain(first)
        finally:
            server.post("/continue_generation", {})
        outputs = [list(stream)[-1]["output_ids"] for stream in streams]
        server.wait_until_idle()
    assert [len(tokens) for tokens in outputs] == [new_tokens] * len(prompts)
    add()
    return outputs
