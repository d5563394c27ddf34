"""The sweep's files, options and launched servers. test_tiny_llama sweeps a real server."""

import json
import re
import sys
import urllib.request

import psutil
import pytest

from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.prompts import Exchange, read_exchanges
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.servers import launched
from support.server import wait_for

SPEC_BENCH = '{"question_id": 1, "turns": ["Caf\u00e9?", "And?"]}\n\n{"turns": ["a\u2028b"], "reference": ["c"]}\n'
SHAREGPT = [
    {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    {"conversations": []},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a repeat"}]},
    {"conversations": [{"from": "gpt", "value": "cut off"}, {"from": "human", "value": "r"}]},
    {"conversation": [{"role": "user", "content": "s"}, {"role": "assistant", "content": "b"}]},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC_BENCH, [("Caf\u00e9?", None), ("a\u2028b", None)]),
        (json.dumps(SHAREGPT, indent=1), [("q", "a"), ("r", None), ("s", "b")]),
        ("\n".join(map(json.dumps, SHAREGPT)), [("q", "a"), ("r", None), ("s", "b")]),
    ],
    ids=["Spec-Bench", "ShareGPT", "ShareGPT lines"],
)
def test_files_are_read_as_people_save_them(tmp_path, text, expected, newline, encoding):
    (tmp_path / "data").write_text(text, encoding, newline=newline)
    assert read_exchanges(tmp_path / "data") == [Exchange(*each) for each in expected]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", "", "has no prompts"),
        ('{"turns": ["a"]}\n{"turns": ["b', "", "neither JSON nor JSON Lines: .*line 2"),
        ('{"turns": ["a"]}\n{"text": "b"}', "", "line 2 of"),
        ('{"turns": [1]}', "", "line 1 of"),
        (SPEC_BENCH, "", "2 prompts, too few for 16"),
        (SPEC_BENCH, "--requests 2 --new-tokens 3", "4 or more"),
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
