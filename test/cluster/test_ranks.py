import subprocess

from sglang_nebula.cluster.ranks import Quorum, RankProcesses
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Heartbeat
from support.server import wait_for
from support.specs import ready


def test_a_worker_is_ready_when_all_of_its_ranks_are_and_the_first_speaks_for_it():
    quorum, first, second = Quorum(2), ready(TARGET, batch_limit=1), ready(TARGET, batch_limit=2)
    assert [quorum.add(0, first), quorum.add(0, first), quorum.add(1, second)] == [None, None, first]


def test_a_worker_is_silent_when_any_rank_is_and_as_stalled_as_the_worst():
    quorum = Quorum(2)
    assert [quorum.add(1, Heartbeat()), quorum.add(1, Heartbeat(3.0))] == [None, None]
    assert quorum.add(0, Heartbeat(1.0)).stalled_s == 3.0
    assert [quorum.add(0, Heartbeat()), quorum.add(0, Heartbeat())] == [None, None]
    assert quorum.add(1, Heartbeat()).stalled_s == 0.0


def test_ranks_end_together_and_report_the_first_cause():
    members = [subprocess.Popen(["sleep", "60"]), subprocess.Popen(["sh", "-c", "exit 3"])]
    assert wait_for(RankProcesses(members).poll, 5) == 3
    assert members[0].returncode == -9
