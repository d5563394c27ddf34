"""The workers of one server: their processes, their arenas and the socket that reaches them."""

import os
from collections.abc import Mapping

from sglang_nebula.cluster.processes import WorkerProcess
from sglang_nebula.cluster.sockets import Hub
from sglang_nebula.cluster.turns import Turns
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.srt.deployment import Assignment, Deployment


class Fleet:
    def __init__(self, deployment: Deployment, environment: Mapping[str, str]) -> None:
        """Start all workers at once. Each reports READY when it has loaded."""
        self.deployment = deployment
        self.hub = Hub()
        self.processes: dict[str, WorkerProcess] = {}
        self._arenas = {
            stage: create_arena(stage, deployment.arena_tokens, plan.token_bytes)
            for stage, plan in deployment.stages.items()
        }
        self._turns = {device: Turns() for device in {worker.device for worker in deployment.workers}}
        for worker in deployment.workers:
            arena, turn = self._arenas[worker.stage], self._turns[worker.device].join()
            assignment = Assignment(
                deployment=deployment,
                worker=worker,
                address=self.hub.invite(worker.id),
                arena_descriptor=arena,
                turn_descriptor=turn,
            )
            self.processes[worker.id] = WorkerProcess(
                "sglang_nebula.srt.runner.main:run_worker",
                assignment,
                {**environment, **worker.environment},
                [arena, turn],
            )
            os.close(turn)

    def check_alive(self) -> None:
        for worker_id, process in self.processes.items():
            process.check_alive(worker_id)

    def stop(self) -> None:
        for process in self.processes.values():
            process.stop()
        for descriptor in self._arenas.values():
            os.close(descriptor)
        for turns in self._turns.values():
            turns.close()
        self.hub.close()
