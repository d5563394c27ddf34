"""Real servers on this machine, one at a time."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from sglang_nebula.tools.sweep.servers import free_port
from support.forking import fork

LAUNCH_SERVER = (sys.executable, "-m", "sglang.launch_server")
TIMEOUT_S = 400
GREEDY = {"temperature": 0, "min_new_tokens": 0, "frequency_penalty": 0}  # whatever the server prefers


def user_environment(**extra):
    ours = ("TRITON_INTERPRET", "RAY_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | extra


def nebula_flags(target, draft, drafters, targets, depth="fixed"):
    """With None for `drafters`, each target holds one."""
    return [
        *("--spec-mode", "nebula", "--model-path", target, "--speculative-draft-model-path", draft),
        *(("--nebula-draft-workers", drafters) if drafters else ("--nebula-draft-placement", "auto")),
        *("--nebula-target-workers", targets, "--nebula-depth", depth),
    ]


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def started(program, *words, command=None, **variables):
    """Yields the process of a module or a script, and its directory, where `log` has its output.

    It is forked, which takes seconds, unless it has a `command` that starts it as a user would.
    """
    program, arguments = str(program), list(map(str, words))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, open(Path(directory, "log"), "w") as log:
        # A short TMPDIR of its own collects its socket files. The path lets it find hooks in `support`.
        path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = user_environment(**{"TMPDIR": directory, "PYTHONPATH": path} | variables)
        if command or torch.cuda.is_available():  # CUDA does not survive a fork
            command = command or (sys.executable, *(() if os.sep in program else ("-m",)), program)
            process = subprocess.Popen(
                [*command, *arguments], stdout=log, stderr=log, env=environment, cwd=directory, start_new_session=True
            )
        else:
            process = fork(program, arguments, log, directory, environment)
        try:
            yield process, Path(directory)
        finally:
            print(Path(log.name).read_text()[-6000:])
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_to_end(program, *words, **variables):
    with started(program, *words, **variables) as (process, directory):
        assert process.wait(TIMEOUT_S) == 0, (directory / "log").read_text()


@contextlib.contextmanager
def launch(*flags, program="sglang.launch_server", api_key=None, port=0, until="fired up", **options):
    port = port or free_port()
    key = ["--api-key", api_key] if api_key else []
    with started(program, *flags, "--port", port, *key, **options) as (process, directory):
        server = Server(process, port, directory, api_key)
        wait_for(lambda: until in server.log() or process.poll() is not None, TIMEOUT_S)
        assert process.poll() is None, server.log()
        yield server


class Server:
    def __init__(self, process, port, directory, api_key):
        self.process, self.port, self.directory = process, port, directory
        self.began = time.time()
        self.url = f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def log(self):
        return (self.directory / "log").read_text()

    def get(self, path):
        return requests.get(self.url + path, headers=self._headers, timeout=TIMEOUT_S)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=TIMEOUT_S, **{"headers": self._headers} | options)

    def delete(self, path):
        return requests.delete(self.url + path, headers=self._headers, timeout=TIMEOUT_S)

    def status(self):
        return self.get("/nebula/status").json()

    def metric(self, name, **labels):
        """The sum of its series that have these labels."""
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def generate(self, prompt, new_tokens=32, fields=None, **params):
        reply = self.post("/generate", request(prompt, new_tokens, fields, **params))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, prompt, new_tokens=32, fields=None, **params):
        body = request(prompt, new_tokens, fields, **params) | {"stream": True}
        with self.post("/generate", body, stream=True) as reply:
            for line in reply.iter_lines():
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def signal_loading(self, role, number):
        """A worker that has often died may still be waiting for its restart, and has no process."""
        for each in self.status()["workers"]:
            if (each["role"], each["state"]) == (role, "starting") and each["pid"]:
                os.kill(each["pid"], number)

    def wait_until_idle(self):
        """Nothing runs on, and all memory has come back."""

        def is_idle():
            status = self.status()
            pools = [pool for each in status["workers"] for pool in (each, each.get("drafter")) if pool]
            held = status["kv"]["host_tokens_in_use"] + sum(each["kv_tokens_in_use"] for each in pools)
            return status["requests"] == {"active": 0, "queued": 0} and held == 0

        wait_for(is_idle)


def request(prompt, new_tokens=32, fields=None, **params):
    """Greedy unless `params` say otherwise."""
    first = prompt if isinstance(prompt, str) else prompt[0]
    return {
        "text" if isinstance(first, str) else "input_ids": prompt,
        "sampling_params": {**GREEDY, "max_new_tokens": new_tokens, **params},
        **(fields or {}),
    }


def concurrently(function, items, stagger_s=0.0):
    def call(index, item):
        time.sleep(index * stagger_s)
        return function(item)

    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, range(len(items)), items))


def stream_through_a_kill(server, prompt, new_tokens, fields=None):
    """Kills whichever target answers it, once that has written some of its KV back."""
    written, is_killed = server.status()["kv"]["written_back_bytes"], False

    def find_victim():
        now = server.status()
        busy = [each for each in now["workers"] if each["role"] == "target" and each["kv_tokens_in_use"]]
        return now["kv"]["written_back_bytes"] > written and busy

    for chunk in server.stream(prompt, new_tokens, fields, ignore_eos=True):
        if not is_killed and len(chunk["output_ids"]) > 48:
            server.post("/pause_generation", {"mode": "in_place"})  # or it might end before its target is found
            os.kill(wait_for(find_victim)[0]["pid"], signal.SIGKILL)
            server.post("/continue_generation", {})
            is_killed = True
    assert len(chunk["output_ids"]) == new_tokens
    assert server.status()["kv"]["migrations"] > 0
    return chunk["output_ids"]
