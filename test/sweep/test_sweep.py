"""The sweep's files, options and launched servers. test_tiny_llama sweeps a real server."""

import re
import sys
import urllib.request

import psutil
import pytest

from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.sweep.acceptance import Verdicts, acceptance_of
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.servers import launched
from support.server import wait_for

SPEC_BENCH = '{"question_id": 1, "turns": ["Caf\u00e9?", "And?"]}\n\n{"turns": ["a\u2028b"], "reference": ["c"]}\n'


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", "", "has no prompts"),
        ('{"turns": ["a"]}\n{"turns": ["b', "", "neither JSON nor JSON Lines: .*line 2"),
        ('{"turns": ["a"]}\n{"text": "b"}', "", "line 2 of"),
        ('{"turns": [1]}', "", "line 1 of"),
        (SPEC_BENCH, "", "2 prompts, too few for 16"),
        (SPEC_BENCH, "--requests 1", "cannot keep 2 clients busy"),
        (SPEC_BENCH, "--requests 2,2,2", "one for each of the 2 loads"),
        (SPEC_BENCH, "--requests 2 --server a=--other", "a name of its own"),
        (SPEC_BENCH, "--server b=localhost:1", "neither a URL"),
        (SPEC_BENCH, "--server ../b=--flag", "expected NAME=URL"),
        (SPEC_BENCH, "--requests 2", "already holds a sweep"),
    ],
)
def test_bad_input_is_named_before_any_server_starts(tmp_path, capsys, text, options, message):
    (tmp_path / "data").write_text(text, "utf-8")
    (tmp_path / "results.json").write_text("earlier")
    common = ["--server", "a=--flag", "--clients", "1,2", "--dataset", tmp_path / "data", "--output", tmp_path]
    with pytest.raises(SystemExit) as stop:
        main(["sweep", *map(str, common), *options.split()])
    assert re.search(message, f"{stop.value.code} {capsys.readouterr().err}")
    assert (tmp_path / "results.json").read_text() == "earlier"


def test_acceptance_is_counted_where_a_server_can_and_otherwise_inferred():
    chain = {"speculative_eagle_topk": 1, "speculative_num_steps": 2, "speculative_num_draft_tokens": 3}
    assert acceptance_of(Verdicts(30, 10), 1.75, chain) == 0.75
    assert acceptance_of(None, 1 + 0.5 + 0.25, chain) == 0.5
    assert acceptance_of(None, None, {}) is None


MOCK = """
import http.server, os, subprocess, sys
if "--fail" in sys.argv:
    sys.exit("no such model")
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['GREETING']} {child.pid}".encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_a_launched_server_gets_its_variables_and_leaves_no_process(tmp_path):
    with launched(["GREETING=a=b", "--flag"], tmp_path / "log", command=[sys.executable, "-c", MOCK]) as url:
        greeting, pid = urllib.request.urlopen(url).read().decode().split()
    assert greeting == "a=b"
    wait_for(lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE, 10)


def test_a_server_that_cannot_start_says_why(tmp_path):
    server = launched(["--fail"], tmp_path / "log", command=[sys.executable, "-c", MOCK])
    with pytest.raises(SweepError, match="exited with: no such model"), server:
        pass
