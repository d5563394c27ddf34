"""2D+2T on tiny models that draft during verification, while workers die, the pools are resized, and clients misbehave.

Where a mount namespace is allowed, the server has 64 MB of /dev/shm, as in a default Docker container.
"""

import contextlib
import json
import os
import random
import re
import signal
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import requests
import zmq
from prometheus_client.parser import text_string_to_metric_families

from support import sabotage
from support.leftovers import Holdings
from support.models import assert_target_chose, small_prompt
from support.server import LAUNCH_SERVER, launch, nebula_flags, request, wait_for

SILENCE_S, BATCH_S, OUTAGE_S, RUNNING, QUEUED, ARENA, STREAMED = 3, 6, 15, 12, 12, 80_000, 240
SMALL_SHM = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh")
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def server(models):
    flags = [
        *nebula_flags(models.small, models.small_draft, 2, 2),
        *("--nebula-heartbeat-timeout", SILENCE_S, "--watchdog-timeout", BATCH_S, "--nebula-outage-timeout", OUTAGE_S),
        *("--max-running-requests", RUNNING, "--max-queued-requests", QUEUED, "--max-total-tokens", ARENA),
        *("--forward-hooks", json.dumps(sabotage.HOOKS), "--admin-api-key", "admin", "--enable-metrics"),
        *("--nebula-overlap", "on" if len(os.sched_getaffinity(0)) > 1 else "off"),
    ]
    wrapper = SMALL_SHM if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode == 0 else ()
    with launch(*flags, command=(*wrapper, *LAUNCH_SERVER), api_key="key") as server:
        yield server


@pytest.fixture(autouse=True)
def _recovered(server):
    wait_for(lambda: {each["state"] for each in workers(server).values()} == {"ready"}, 90)


def workers(server):
    return {each["id"]: each for each in server.status()["workers"]}


def restarts(server, role):
    """Those under way too."""
    return sum(each["restarts"] + (each["pid"] is None) for each in workers(server).values() if each["role"] == role)


def send_signal(server, number, *names):
    pids = [workers(server)[name]["pid"] for name in names]
    for pid in pids:
        os.kill(pid, number)


def admin(server, method, path, body=None):
    return requests.request(method, server.url + path, json=body, headers=ADMIN, timeout=30)


def stream_all(server, disturb=lambda: None):
    """Eight streams, half of them seeded, with `disturb` in their midst. Returns their ids and their longest stall."""
    received = [[] for _ in range(8)]

    def stream(index):
        options = {"temperature": index % 2, "sampling_seed": index, "ignore_eos": True}
        for chunk in server.stream(small_prompt(20, index), STREAMED, **options):
            received[index].append((time.monotonic(), chunk["output_ids"]))

    with ThreadPoolExecutor(len(received)) as threads:
        streams = [threads.submit(stream, index) for index in range(len(received))]
        wait_for(lambda: min(map(len, received)) > 2)
        disturb()
        assert not any(each.done() for each in streams), "the disturbance came too late"
    for each in streams:
        each.result()
    steps = [pair for chunks in received for pair in pairwise(chunks)]
    assert all(later[: len(earlier)] == earlier for (_, earlier), (_, later) in steps)
    return [chunks[-1][1] for chunks in received], max(later - earlier for (earlier, _), (later, _) in steps)


@pytest.fixture(scope="module")
def undisturbed(models, server):
    texts, _ = stream_all(server)
    for index, ids in enumerate(texts):
        assert len(ids) == STREAMED
        assert_target_chose(models.small, small_prompt(20, index), ids, temperature=index % 2, seed=index)
    return texts


@pytest.mark.parametrize(
    ("number", "victims"),
    [
        (signal.SIGKILL, ["target-0"]),
        (signal.SIGKILL, ["draft-1", "target-1"]),
        (signal.SIGKILL, ["draft-0", "draft-1"]),
        (signal.SIGSTOP, ["draft-0", "target-1"]),
    ],
)
def test_streams_go_on_unchanged_when_workers_are_killed_or_frozen(server, undisturbed, number, victims):
    before = workers(server)
    texts, stall_s = stream_all(server, lambda: send_signal(server, number, *victims))
    print(f"The longest stall was {stall_s:.2f} s.")
    assert texts == undisturbed
    assert stall_s < 2 + SILENCE_S * (number == signal.SIGSTOP)
    wait_for(lambda: all(workers(server)[name]["restarts"] > before[name]["restarts"] for name in victims))
    for name in victims:
        assert not psutil.pid_exists(before[name]["pid"])
        assert ("silent" if number == signal.SIGSTOP else "signal 9") in workers(server)[name]["last_failure"]
    server.wait_until_idle()


def test_streams_go_on_while_the_router_is_frozen(server, undisturbed):
    router = server.status()["router"]["pid"]
    before = workers(server)
    try:
        assert stream_all(server, lambda: os.kill(router, signal.SIGSTOP))[0] == undisturbed
        assert psutil.Process(router).status() == psutil.STATUS_STOPPED
        time.sleep(SILENCE_S)
    finally:
        os.kill(router, signal.SIGCONT)
    server.wait_until_idle()
    assert [each["pid"] for each in workers(server).values()] == [each["pid"] for each in before.values()]


def test_restarted_workers_serve_and_speculate_again(server, undisturbed):
    before = workers(server)
    assert stream_all(server)[0] == undisturbed
    assert all(each["batches"] > before[name]["batches"] for name, each in workers(server).items())
    assert server.generate(small_prompt(20), 60, ignore_eos=True)["meta_info"]["spec_accept_length"] > 2


@pytest.mark.parametrize(
    ("trigger", "failure"),
    [(sabotage.HANG_ONCE, "did not finish a batch"), (sabotage.RUN_OUT_OF_MEMORY_ONCE, "code 1")],
)
def test_a_request_outlives_a_device_that_hangs_or_runs_out_of_memory(models, server, trigger, failure):
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.generate, trigger, 12)
        time.sleep(1)
        assert server.get("/health").status_code == 200
        assert trigger != sabotage.HANG_ONCE or not reply.done(), "health must not wait for the hung worker"
    assert_target_chose(models.small, trigger, reply.result()["output_ids"])
    assert any(failure in (each["last_failure"] or "") for each in workers(server).values())


def test_a_request_that_crashes_targets_fails_alone(server, undisturbed):
    before = restarts(server, "target")
    with ThreadPoolExecutor(1) as thread:
        replies = []
        body = request(sabotage.CRASH_TARGETS, 8)
        texts, _ = stream_all(server, lambda: replies.append(thread.submit(server.post, "/generate", body)))
    assert (replies[0].result().status_code, "crashes target workers" in replies[0].result().text) == (500, True)
    assert texts == undisturbed
    assert restarts(server, "target") == before + 3


def test_a_request_that_crashes_drafters_is_answered_by_a_target_alone(models, server):
    before, prompt = restarts(server, "draft"), [*sabotage.CRASH_DRAFTERS, 99]
    assert_target_chose(models.small, prompt, server.generate(prompt, 60, ignore_eos=True)["output_ids"])
    assert 2 <= restarts(server, "draft") - before <= 3  # it may finish while both are down


def test_with_no_target_health_fails_and_requests_wait_for_a_bounded_time(models, server):
    running = server.stream(small_prompt(5), 2000, ignore_eos=True)
    next(running)
    send_signal(server, signal.SIGKILL, "target-0", "target-1")
    began = time.monotonic()
    wait_for(lambda: server.get("/ready").status_code == 503, 2)
    with ThreadPoolExecutor() as threads:
        bodies = [request(small_prompt(5)), request(small_prompt(5), regex="[a-f]{3}")]
        waiting = [threads.submit(server.post, "/generate", body) for body in bodies]
        wait_for(lambda: server.signal_loading("target", signal.SIGSTOP) or all(each.done() for each in waiting))
    assert OUTAGE_S - 1 < time.monotonic() - began < OUTAGE_S + 5
    assert [(each.result().status_code, "No target" in each.result().text) for each in waiting] == [(503, True)] * 2
    assert list(running)[-1]["meta_info"]["finish_reason"]["status_code"] == 503
    assert [server.get(path).status_code for path in ("/health", "/health_generate", "/ready")] == [503] * 3

    server.signal_loading("target", signal.SIGKILL)
    wait_for(lambda: server.get("/health").status_code == 200, 90)
    assert_target_chose(models.small, small_prompt(5), server.generate(small_prompt(5))["output_ids"])
    server.wait_until_idle()


def test_pools_grow_and_shrink_under_load(server, undisturbed):
    added = []

    def add():
        added.extend(admin(server, "POST", "/nebula/workers", {"role": role}) for role in ("draft", "target"))

    def drain():
        for name in ("draft-0", "draft-1", "target-0", "target-1"):
            assert admin(server, "DELETE", f"/nebula/workers/{name}").status_code == 202

    assert stream_all(server, add)[0] == undisturbed
    assert [(each.status_code, each.json()["id"]) for each in added] == [(202, "draft-2"), (202, "target-2")]
    wait_for(lambda: all(each["state"] == "ready" for each in workers(server).values()))
    pids = [each["pid"] for name, each in workers(server).items() if not name.endswith("2")]
    texts, stall_s = stream_all(server, drain)
    assert (texts, stall_s < 2) == (undisturbed, True)
    wait_for(lambda: list(workers(server)) == ["draft-2", "target-2"])
    assert not any(map(psutil.pid_exists, pids))
    assert admin(server, "DELETE", "/nebula/workers/target-2").status_code == 409
    for role in ("draft", "target"):
        assert admin(server, "POST", "/nebula/workers", {"role": role}).json() == {"id": f"{role}-0"}


def test_a_drafter_that_follows_the_last_one_finds_the_cached_draft_kv_intact(server):
    def acceptance():
        """Each of these requests has one proposal. In a longer one, the number of rounds would depend on timing."""
        replies = (server.generate(prompt + text[:end], 3, ignore_eos=True) for end in range(0, 60, 2))
        return [reply["meta_info"]["spec_num_correct_drafts"] for reply in replies]

    server.wait_until_idle()
    assert server.post("/flush_cache", headers=ADMIN).status_code == 200
    text = server.generate(prompt := small_prompt(300, 5), 60, ignore_eos=True)["output_ids"]
    before = acceptance()
    assert sum(before) > len(before) / 2
    for name in ("draft-0", "draft-2"):
        admin(server, "DELETE", f"/nebula/workers/{name}")
    wait_for(lambda: all(each["role"] == "target" for each in workers(server).values()))
    assert server.generate(small_prompt(9), 9, ignore_eos=True)["meta_info"]["spec_num_proposed_drafts"] == 0
    for _ in range(2):
        admin(server, "POST", "/nebula/workers", {"role": "draft"})
    wait_for(lambda: all(each["state"] == "ready" for each in workers(server).values()))
    assert acceptance() == before


def test_admin_routes_need_the_admin_key_and_name_what_is_wrong(server):
    for method, path in [("POST", "/workers"), ("DELETE", "/workers/draft-0"), ("GET", "/trace")]:
        for headers in ({}, {"Authorization": "Bearer key"}):
            reply = requests.request(method, f"{server.url}/nebula{path}", headers=headers, timeout=30)
            assert reply.status_code == 401
    for method, path, body, status, named in [
        ("POST", "/workers", {"role": "judge"}, 400, "role"),
        ("POST", "/workers", {"role": "draft", "count": 2}, 400, "count"),
        ("POST", "/workers", {"role": "draft", "device": 0}, 409, "no GPU 0"),
        ("DELETE", "/workers/target-9", None, 404, "target-9"),
        ("GET", "/trace?seconds=-1", None, 400, "seconds"),
    ]:
        reply = admin(server, method, f"/nebula{path}", body)
        assert (reply.status_code, named in reply.text) == (status, True), reply.text
    assert len(workers(server)) == 4


@pytest.mark.parametrize("grammar", [None, "[a-z]{%d}"])
def test_a_full_queue_and_a_long_prompt_are_refused_at_once_and_the_rest_finish(server, grammar):
    def send(index):
        return server.post("/generate", request(small_prompt(4, index), 4, regex=grammar and grammar % (index + 2)))

    rids = [f"full{index}." for index in range(RUNNING)]
    with ThreadPoolExecutor(QUEUED + 4) as threads:
        running = threads.submit(server.generate, [small_prompt(4, 99)] * RUNNING, 4000, {"rid": rids}, ignore_eos=True)
        wait_for(lambda: server.status()["requests"]["active"] == RUNNING)
        replies = [threads.submit(send, index) for index in range(QUEUED + 3)]
        wait_for(lambda: sum(each.done() for each in replies) == 3, 3)
        too_long = server.post("/generate", request(small_prompt(5000)))
        assert (too_long.status_code, "context length" in too_long.text) == (400, True)
        assert server.status()["requests"] == {"active": RUNNING, "queued": QUEUED}
        for rid in rids:
            server.post("/abort_request", {"rid": rid}, headers=ADMIN)
    assert len(running.result()) == RUNNING
    outcomes = [(each.result().status_code, "queue is full" in each.result().text) for each in replies]
    assert sorted(outcomes) == [(200, False)] * QUEUED + [(503, True)] * 3


def test_a_client_that_stops_reading_delays_no_one_and_its_leaving_frees_all(server, undisturbed):
    # Each chunk repeats all logprobs so far, which soon fills the socket's buffers.
    fields = {"stream": True, "return_logprob": True, "top_logprobs_num": 20}
    body = json.dumps(request(small_prompt(5), 2000, fields, ignore_eos=True))
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\nContent-Length: {len(body)}\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.port))
        client.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
        wait_for(lambda: server.status()["requests"]["active"])
        texts, stall_s = stream_all(server)
        assert (texts, stall_s < 2) == (undisturbed, True)
    server.wait_until_idle()


def test_sockets_and_arenas_are_private_and_need_no_room_in_dev_shm(server):
    holdings, arenas, listeners = Holdings(server), {}, []
    for process in holdings.processes:
        listeners += [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if re.match("/memfd:nebula-(draft|target)", name := os.readlink(path)):
                    arenas[name] = path.stat()
    assert set(listeners) == {"127.0.0.1"}
    assert [stat.S_IMODE(each.st_mode) for each in arenas.values()] == [0o600] * 2
    assert len(holdings.in_dev_shm) == 1, "SGLang's load report, and nothing for each worker"
    assert sum(holdings.in_dev_shm.values()) < 1 << 20 < 64 << 20 < sum(each.st_size for each in arenas.values())
    (directory,) = server.directory.glob("nebula-*")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert all(directory in path.parents for path in server.directory.rglob("*") if path.is_socket())


def test_a_strangers_frames_on_the_workers_socket_are_dropped_and_counted(server):
    (path,) = server.directory.glob("nebula-*/*/hub")
    before, frames = (
        server.status()["scheduler"]["dropped_messages"],
        [b"", b"\xc1" * 99, b"\x92\x01\x92\xa9Heartbeat\x00"],
    )
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"ipc://{path}")
        for frame in frames:
            stranger.send(frame)
        wait_for(lambda: server.status()["scheduler"]["dropped_messages"] == before + len(frames))
    assert server.generate(small_prompt(3), 2)["output_ids"]


def test_metrics_match_the_status_and_feed_every_panel_of_the_dashboard(server, pytestconfig):
    def scrape():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {(each.name, each.labels.get("worker")): each.value for family in families for each in family.samples}

    server.generate(small_prompt(9), 40, ignore_eos=True)
    server.wait_until_idle()
    status = server.status()
    wait_for(lambda: scrape()["sglang:nebula_scheduler_accepted_total", None] == status["scheduler"]["accepted"] > 0)
    values = scrape()
    for each in status["workers"]:
        assert values["sglang:nebula_worker_ready", each["id"]] == 1
        assert values["sglang:nebula_worker_busy_seconds_total", each["id"]] == pytest.approx(each["busy_seconds"])
    panels = json.loads((pytestconfig.rootpath / "docs" / "grafana.json").read_text())["panels"]
    used = {name for panel in panels for query in panel["targets"] for name in re.findall(r"sglang:\w+", query["expr"])}
    served = {name for name, _ in values}
    assert {name for name in served if name.startswith("sglang:nebula")} <= used <= served
    assert re.search(r"Nebula: drafts 2/2 ready, busy [1-9].* acceptance [1-9]\d%", server.log())


def test_a_trace_shows_the_last_seconds_of_each_worker(server):
    stream_all(server)
    events = admin(server, "GET", "/nebula/trace?seconds=3").json()["traceEvents"]
    assert {each["args"]["name"] for each in events if each["name"] == "process_name"} == set(workers(server))
    slices = [each for each in events if each["ph"] == "X"]
    assert {"round", "write-back"} <= {each["name"] for each in slices}
    assert 0 < max(each["ts"] for each in slices) - min(each["ts"] for each in slices) < 4e6


def soak(server, indices):
    """Mixed requests, a fifth of which are aborted or abandoned. Nothing may be in use after them."""

    def send(index):
        rng = random.Random(index)
        prompt = small_prompt(rng.choice([1, 9, 40]), index % 5) + small_prompt(rng.choice([1, 30, 300]), index)
        options = rng.choice(
            [{}, {"temperature": 1, "top_p": 0.9}, {"frequency_penalty": 0.3}, {"stop": "e"}, {"regex": "[a-z]{6}"}]
        )
        fields = {"rid": f"soak{index}.", "return_logprob": rng.random() < 0.2}
        if rng.random() < 0.8:
            return server.generate(prompt, rng.choice([1, 4, 16]), fields, **options)["output_ids"]
        with contextlib.closing(server.stream(prompt, 200, fields, ignore_eos=True)) as stream:
            first = next(stream)["output_ids"]
            if rng.random() < 0.5:  # and otherwise it just disconnects
                server.post("/abort_request", {"rid": fields["rid"]}, headers=ADMIN)
            return first

    before = [each["pid"] for each in workers(server).values()]
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(send, indices))
    server.wait_until_idle()
    assert [each["pid"] for each in workers(server).values()] == before


def test_mixed_requests_with_aborts_leave_nothing_in_use(server):
    soak(server, range(150))


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_memory_is_flat_over_ten_thousand_of_them(server):
    """It leaves out the arenas, which are of a fixed size but are touched bit by bit."""
    sizes_mb = []
    for first in range(0, 10_000, 2000):
        soak(server, range(first, first + 2000))
        files = [Path(f"/proc/{each.pid}/status").read_text() for each in Holdings(server).processes]
        sizes = [int(re.search(r"RssAnon:\s*(\d+)", text)[1]) // 1000 for text in files]
        sizes_mb.append(sum(sizes))
        print(f"After {first + 2000} requests, {sum(sizes)} MB of anonymous memory: {sizes}")
    assert sizes_mb[-1] - sizes_mb[1] < 40


def test_sigterm_finishes_the_streams_and_leaves_nothing(server, undisturbed):
    """This ends the server, so it comes last."""
    holdings = Holdings(server)

    def terminate():
        server.process.terminate()
        wait_for(lambda: server.get("/health").status_code == 503, 5)
        chat = {"model": "m", "prompt": [5], "stream": True}
        new = [("/generate", request([5], 2, {"stream": each})) for each in (False, True)] + [("/v1/completions", chat)]
        assert [server.post(*each).status_code for each in new] == [503] * 3

    assert stream_all(server, terminate)[0] == undisturbed
    assert server.process.wait(60) in (0, -signal.SIGTERM)
    holdings.assert_gone()
