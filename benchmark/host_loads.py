"""The loads of host.py. Each measures a running server once, and returns its figures by their labels."""

import itertools
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from random import Random

import pass_timer
from black_box import HTTP_SERVER, ROUTER, BenchmarkError, greedy, wait_for
from checkpoints import CONTEXT, ONE_LAYER, continuation, cycle_tokens

MIB = 1 << 20
_SHORT_PROMPT = 16
_STREAMS = 8
_WATCH_S = 3.0  # for which streams are read after a kill


def random_prompts(count, length, seed):
    rng = Random(f"{count} {length} {seed}")
    return [rng.choices(cycle_tokens(ONE_LAYER.vocab), k=length) for _ in range(count)]


def check_output(prompt, output, count):
    """A figure counts only if the answer was the target's."""
    if output != continuation(ONE_LAYER.vocab, prompt[-1], count):
        raise BenchmarkError(f"the server's {len(output)} tokens are not the target's first {count}")


def generate(server, prompts, new_tokens):
    for prompt, reply in zip(prompts, server.generate(prompts, new_tokens), strict=True):
        check_output(prompt, reply["output_ids"], new_tokens)


def warm_up(server, requests):
    generate(server, random_prompts(requests, _SHORT_PROMPT, "warm-up"), 64)


def _growth(before, after):
    return {key: value - before.get(key, 0) for key, value in after.items()}


def throughput(server, seed, requests, layout=""):
    prompts, new_tokens = random_prompts(requests, _SHORT_PROMPT, seed), 128
    server.flush_cache()
    before = server.cpu_seconds()
    generate(server, prompts, new_tokens)
    seconds = sum(_growth(before, server.cpu_seconds()).values())
    return {f"Tokens a CPU second{layout}": requests * new_tokens / seconds}


def _host_seconds(server, passes):
    """The CPU time of each process so far, less that of its model's passes."""
    in_passes = pass_timer.read_seconds(passes)
    return {pid: seconds - in_passes.get(pid, 0) for pid, seconds in server.cpu_seconds().items()}


def round_costs(server, seed, requests, passes):
    """All time is charged to the speculative rounds, that of admission, prefill and any plain steps included."""
    prompts = random_prompts(requests, _SHORT_PROMPT, seed)
    server.flush_cache()
    first, names = server.final_status(), server.process_names()
    host_before, passes_before = _host_seconds(server, passes), pass_timer.read_seconds(passes)
    generate(server, prompts, 512)
    host, in_passes = _growth(host_before, _host_seconds(server, passes)), pass_timer.read_seconds(passes)
    in_passes, last = _growth(passes_before, in_passes), server.final_status()

    if untimed := [each["id"] for each in last["workers"] if not in_passes.get(each["pid"])]:
        raise BenchmarkError(f"no pass of {', '.join(untimed)} was timed: did it run --forward-hooks?")
    steps, plain, proposed, accepted = (
        last["scheduler"][name] - first["scheduler"][name] for name in ("rounds", "plain_steps", "proposed", "accepted")
    )
    if not (rounds := steps - plain):
        raise BenchmarkError("the server ran no speculative round")
    micros = Counter()
    for pid, seconds in host.items():
        micros[names.get(pid, "other processes")] += 1e6 * seconds / rounds
    http = micros.pop(HTTP_SERVER)

    figures = {"Host time of a round, µs": sum(micros.values())}
    figures |= {f"Of that in {name}, µs": value for name, value in sorted(micros.items())}
    figures |= {"Left out: the HTTP server, µs": http, "Left out: passes, µs": 1e6 * sum(in_passes.values()) / rounds}
    for old, new in zip(first["workers"], last["workers"], strict=True):
        batches, members = (new[name] - old[name] for name in ("batches", "batched_requests"))
        figures[f"Mean batch of {new['id']}"] = members / max(batches, 1)
    figures |= {"Plain steps, % of all": 100 * plain / steps, "Tokens a round": 1 + accepted / rounds}
    figures["Proposals a round"] = proposed / rounds
    figures["Router's CPU time a round, µs"] = micros[ROUTER]
    if "relay" in micros:
        figures["Relay's CPU time a round, µs"] = micros["relay"]
    return figures


def growth(server, seed, requests, passes, idle_bytes):
    """Memory that a load has freed may stay resident, so each peak is counted from the same idle server."""
    loads = {
        "Base load": (requests, 200),
        "10x the requests": (10 * requests, 200),
        "10x the context": (requests, 2000),
    }
    measured = {}
    for name, (count, length) in loads.items():
        prompts, peak_bytes = random_prompts(count, length, seed), 0
        server.flush_cache()
        host_before, began = _host_seconds(server, passes), time.perf_counter()
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(generate, server, prompts, 64)
            while wait([done], timeout=0.1).not_done:
                peak_bytes = max(peak_bytes, server.rss_bytes())
        seconds = time.perf_counter() - began
        done.result()
        host_s = sum(_growth(host_before, _host_seconds(server, passes)).values())
        measured[name] = seconds, host_s, max(peak_bytes, server.rss_bytes()) - idle_bytes

    figures, (base_s, base_host_s, _) = {}, measured["Base load"]
    for name, (seconds, host_s, added_bytes) in measured.items():
        if name == "Base load":
            figures |= {"Base load: time, s": seconds, "Base load: host time, s": host_s}
        else:
            figures |= {f"{name}: time, x": seconds / base_s, f"{name}: host time, x": host_s / base_host_s}
        # Only the first repeat starts from an idle server's memory.
        if seed == 0:
            figures[f"{name}: peak RSS added, MiB"] = added_bytes / MIB
    return figures


def restored_kv(server, seed, requests, rule):
    server.flush_cache()
    first = server.final_status()["kv"]
    generate(server, random_prompts(requests, 1000, seed), 32)
    moved = _growth(first, server.final_status()["kv"])
    return {f"Restored {rule}, MiB": moved["restored_bytes"] / MIB, f"Migrations {rule}": moved["migrations"]}


def failover(server, seed):
    return {
        f"Longest pause when a {name} is killed, s": _longest_pause(server, role, f"{role} {seed}")
        for role, name in (("target", "target"), ("draft", "drafter"))
    }


def _longest_pause(server, role, seed):
    """Kill the busiest worker of a role under eight streams, and return the longest gap between two chunks."""
    wait_for(lambda: all(each["state"] == "ready" for each in server.status()["workers"]), "all workers to be ready")
    earlier = {each["id"]: each["batched_requests"] for each in server.final_status()["workers"]}
    arrivals, stop_at = [[] for _ in range(_STREAMS)], float("inf")

    def read(prompt, times):
        body = greedy(prompt, CONTEXT - 4 * _SHORT_PROMPT) | {"stream": True}
        with server.call("POST", "/generate", json=body, stream=True) as reply:
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    latest = line
                    times.append(time.perf_counter())
                    if times[-1] > stop_at:
                        break
        chunk = json.loads(latest.removeprefix(b"data: "))
        if "error" in chunk:
            raise BenchmarkError(f"a stream failed: {chunk['error']}")
        check_output(prompt, chunk["output_ids"], chunk["meta_info"]["completion_tokens"])

    def busiest():
        work = {
            each["pid"]: each["batched_requests"] - earlier[each["id"]]
            for each in server.status()["workers"]
            if each["role"] == role
        }
        return any(work.values()) and max(work, key=work.get)

    with ThreadPoolExecutor(_STREAMS) as threads:
        readers = threads.map(read, random_prompts(_STREAMS, _SHORT_PROMPT, seed), arrivals)
        try:
            wait_for(lambda: min(map(len, arrivals)) >= 8, "the streams to begin")
            pid = wait_for(busiest, f"a {role} worker to be busy")
            [victim] = [each for each in server.processes() if each.pid == pid]
            killed_at = time.perf_counter()
            victim.kill()
        finally:
            stop_at = time.perf_counter() + _WATCH_S
        list(readers)
    if any(times[-1] < killed_at for times in arrivals):
        raise BenchmarkError("a stream ended before the worker was killed")
    wait_for(lambda: all(each["pid"] != pid for each in server.status()["workers"]), "the death to be noticed")
    return max(later - last for times in arrivals for last, later in itertools.pairwise(times) if later > killed_at)


def start_up(server):
    server.generate([list(range(100, 132))], 16)
    return {
        "Time to start, s": server.start_s,
        "Memory as PSS, GiB": server.pss_bytes() / (1024 * MIB),
        "Memory as RSS, GiB": server.rss_bytes() / (1024 * MIB),
    }
