import subprocess

from sglang_nebula.cluster.ranks import RankProcesses
from sglang_nebula.cluster.sockets import Hub, Link
from sglang_nebula.core.messages import Done, Heartbeat, Outcome, Release, Transfer, Written
from sglang_nebula.protocol.stage import Stage
from support.frontend import ready
from support.server import wait_for


def test_a_worker_has_said_only_what_all_of_its_ranks_have():
    hub = Hub()
    address = hub.invite("w", ranks=2)
    links = [Link(address, rank) for rank in range(2)]

    def heard(rank, report):
        links[rank].send(report)
        assert hub.wait(5)
        return [report for _, report in hub.receive()]

    spec, outcomes = ready(Stage.TARGET), [Outcome(1, [7])]
    assert [heard(1, spec), heard(1, Heartbeat()), heard(1, Heartbeat()), heard(0, spec)] == [[], [], [], [spec]]
    assert [heard(0, Done(1, outcomes, 3.0)), heard(0, Written(1, Transfer(), Transfer(8, 1.0)))] == [[], []]
    assert heard(1, Done(1, outcomes, 2.0)) == [Done(1, outcomes, 2.0)]
    assert heard(1, Written(1, Transfer(), Transfer(8, 4.0))) == [Written(1, Transfer(), Transfer(16, 4.0))]

    hub.send("w", Release([1]))
    assert [list(link.receive()) for link in links if link.socket.poll(5000)] == [[Release([1])]] * 2
    for end in (hub, *links):
        end.close()


def test_ranks_end_together_and_report_the_first_cause():
    members = [subprocess.Popen(["sleep", "60"]), subprocess.Popen(["sh", "-c", "exit 3"])]
    assert wait_for(RankProcesses(members).poll, 5) == 3
    assert members[0].returncode == -9
