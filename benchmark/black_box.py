"""A server as a benchmark sees it from outside: its HTTP routes, its status and its processes."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
import requests

from sglang_nebula.tools.sweep.servers import launched

HTTP_SERVER = "HTTP server"
ROUTER = "router"
TIMEOUT_S = 600
# Workers report their counters now and then, so the status is final only once it has stood still for this long.
_SETTLE_S = 1.2


class BenchmarkError(Exception):
    pass


@contextlib.contextmanager
def serve(flags, log, **variables):
    # SGLang builds kernels with tools from its own environment.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    words = [*(f"{name}={value}" for name, value in variables.items()), *map(str, flags)]
    others, began = set(psutil.Process().children()), time.perf_counter()
    with launched(words, log) as url:
        [launcher] = set(psutil.Process().children()) - others
        yield Server(url, launcher, time.perf_counter() - began, has_status="--spec-mode" in words)


def greedy(prompt, new_tokens):
    """The body of a request for one prompt, or for a list of them."""
    return {
        "input_ids": prompt,
        "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
    }


def wait_for(condition, what):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"gave up waiting for {what} after {TIMEOUT_S} s")
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, url, launcher, start_s, has_status):
        self.url, self.start_s, self.has_status = url, start_s, has_status
        self._launcher = launcher

    def call(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False  # a proxy must not see local traffic
            reply = session.request(method, self.url + path, timeout=TIMEOUT_S, **options)
        if not reply.ok:
            raise BenchmarkError(f"{path} answered {reply.status_code}: {reply.text}")
        return reply

    def generate(self, prompts, new_tokens):
        """Send all prompts in one call, which keeps the HTTP server's share of the work small."""
        return self.call("POST", "/generate", json=greedy(prompts, new_tokens)).json()

    def flush_cache(self):
        """The server refuses while it is still releasing requests."""

        def flushed():
            with contextlib.suppress(BenchmarkError):
                return self.call("POST", "/flush_cache")

        wait_for(flushed, "the prefix cache to be flushed")

    def status(self):
        return self.call("GET", "/nebula/status").json()

    def final_status(self):
        """The status once it counts all the work that has been done."""

        def settled():
            earlier = self.status()
            time.sleep(_SETTLE_S)
            status = self.status()
            is_still = all(status[section] == earlier[section] for section in ("scheduler", "kv"))
            return status if is_still and not any(status["requests"].values()) else None

        return wait_for(settled, "the server to be idle")

    def processes(self):
        return [self._launcher, *self._launcher.children(recursive=True)]

    def process_names(self):
        """What each process is, by pid."""
        titles = {each.pid: title.removeprefix("sglang::") for each in self.processes() if (title := _title(each))}
        names = {pid: title.removeprefix("nebula_") for pid, title in titles.items()}
        names |= {pid: HTTP_SERVER for pid, title in titles.items() if title.startswith("tokenizer_worker")}
        if self.has_status:
            status = self.status()
            # Release 0.1.0 does not name its router, which runs in the place of SGLang's scheduler.
            routers = [status["router"]["pid"]] if "router" in status else _having(titles, "scheduler")
            names |= dict.fromkeys(routers, ROUTER)
            names |= {pid: worker["id"] for worker in status["workers"] for pid in worker["rank_pids"]}
        return names | {self._launcher.pid: HTTP_SERVER}

    def cpu_seconds(self):
        """User and system time, by pid."""
        return self._read(lambda process: sum(process.cpu_times()[:2]))

    def rss_bytes(self):
        """Quick to read, but a page that several processes share counts once for each."""
        return sum(self._read(lambda process: process.memory_info().rss).values())

    def pss_bytes(self):
        """A shared page counts once in all."""
        return sum(self._read(lambda process: process.memory_full_info().pss).values())

    def _read(self, figure):
        figures = {}
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                figures[process.pid] = figure(process)
        return figures


def _title(process):
    """The title that one of SGLang's processes gives itself, or else nothing."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((word for word in process.cmdline()[:1] if word.startswith("sglang::")), None)


def _having(titles, wanted):
    return [pid for pid, title in titles.items() if title == wanted]
