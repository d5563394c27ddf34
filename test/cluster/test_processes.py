"""Children, and the files that a janitor removes after them."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from sglang_nebula.cluster.janitor import remove_at_end_of
from support.server import wait_for

# A template must be taken before any thread has started, so not in pytest's process.
PARENT = r"""
import os, sys, time
from sglang_nebula.cluster.processes import spawn
from sglang_nebula.cluster.template import Template

def write(text, descriptor):
    os.write(descriptor, text)

template, (reader, writer) = Template([]), os.pipe()
assert template.spawn("__main__:write", b"hello", [writer]).wait() == 0
assert os.read(reader, 9) == b"hello"
assert template.spawn("math:sqrt", -1).wait() == 1
waiting = r"import os, time; os.write(1, b'%d\n' % os.getpid()); time.sleep(600)"
children = [template.spawn("builtins:exec", waiting), spawn("builtins:exec", waiting, os.environ)]
assert [each.poll() for each in children] == [None, None]
if sys.argv[1] == "dead":
    template._process.kill()
    assert [template.spawn("time:sleep", 600) for _ in range(2)] == [None, None]
os.write(1, b"%d\n" % os.getpid())
time.sleep(600)
"""


@pytest.mark.parametrize("template", ["alive", "dead"])
def test_children_forked_or_fresh_are_our_own_and_die_with_us_even_when_frozen(template):
    with subprocess.Popen([sys.executable, "-c", PARENT, template], stdout=subprocess.PIPE, text=True) as parent:
        try:
            started = {int(parent.stdout.readline()) for _ in range(3)}
            children = [psutil.Process(pid) for pid in started - {parent.pid}]
            assert [each.ppid() for each in children] == [parent.pid] * 2
            for each in children:
                each.send_signal(signal.SIGSTOP)
            family = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_janitor_removes_its_paths_only_after_the_last_holder_has_gone(tmp_path):
    doomed, kept = tmp_path / "a b $c", tmp_path / "a"
    for each in (doomed, kept):
        (each / "inner").mkdir(parents=True)
    reader, writer = os.pipe()
    remove_at_end_of(reader, [str(doomed)])
    os.close(reader)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[writer]):
        os.close(writer)
        time.sleep(0.5)
        assert doomed.exists()
    wait_for(lambda: not doomed.exists(), 5)
    assert kept.exists()
