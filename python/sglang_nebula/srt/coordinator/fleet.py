"""The workers of one server: their processes, their arenas and the socket that reaches them."""

import os
from collections.abc import Mapping

from sglang_nebula.cluster.processes import Process, describe_exit, spawn, stop
from sglang_nebula.cluster.template import Template
from sglang_nebula.cluster.sockets import Hub
from sglang_nebula.cluster.turns import Turns
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.srt.deployment import Assignment, Deployment

_WORKER = "sglang_nebula.srt.runner.main:run_worker"


class Fleet:
    def __init__(self, deployment: Deployment, environment: Mapping[str, str]) -> None:
        """Start all workers at once. Each reports READY when it has loaded."""
        self.deployment = deployment
        self._template = None if deployment.gpus else Template([_WORKER.split(":")[0], "sglang.srt.models.registry"])
        self.hub = Hub()
        self.processes: dict[str, Process] = {}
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
            )
            forked = self._template and self._template.spawn(_WORKER, assignment, [arena, turn])
            variables = {**environment, **worker.environment}
            self.processes[worker.id] = forked or spawn(_WORKER, assignment, variables, [arena, turn])
            os.close(turn)

    def check_alive(self) -> None:
        for worker_id, process in self.processes.items():
            if (code := process.poll()) is not None:
                raise RuntimeError(f"worker {worker_id} {describe_exit(code)}; its own log is above")

    def stop(self) -> None:
        for process in self.processes.values():
            stop(process)
        if self._template:
            self._template.close()
        for descriptor in self._arenas.values():
            os.close(descriptor)
        for turns in self._turns.values():
            turns.close()
        self.hub.close()
