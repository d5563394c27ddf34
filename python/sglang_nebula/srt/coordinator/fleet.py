"""The workers of one server: their processes, their arenas and the socket that reaches them."""

import os
from collections.abc import Mapping

from sglang_nebula.cluster.processes import WorkerProcess
from sglang_nebula.cluster.sockets import Hub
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
        for worker in deployment.workers:
            arena = self._arenas[worker.stage]
            assignment = Assignment(
                deployment=deployment, stage=worker.stage, address=self.hub.invite(worker.id), arena_descriptor=arena
            )
            self.processes[worker.id] = WorkerProcess(
                "sglang_nebula.srt.runner.main:run_worker", assignment, {**environment, **worker.environment}, [arena]
            )

    def check_alive(self) -> None:
        for worker_id, process in self.processes.items():
            process.check_alive(worker_id)

    def stop(self) -> None:
        for process in self.processes.values():
            process.stop()
        for descriptor in self._arenas.values():
            os.close(descriptor)
        self.hub.close()
