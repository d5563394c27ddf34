"""The router's side of a pipeline: one worker, whose ranks may be on several machines."""

from functools import partial
from typing import Any

from sglang_nebula.cluster.sites import LocalSite, WorkerHandle
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.policy.router.supervisor import ResizeError
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.router import main
from sglang_nebula.router.fleet import Fleet
from sglang_nebula.spexis.nodes import FirstNode
from sglang_nebula.spexis.summary import summarize


class PipelineFleet(Fleet):
    def __init__(self, deployment: Deployment, site: LocalSite, *others: Any) -> None:
        self._nodes = FirstNode(deployment, site) if deployment.nodes else None
        super().__init__(deployment, site, *others)

    def add(self, stage: Stage, gpu: int | None) -> str:
        raise ResizeError("adding a worker is not supported with --spec-mode spexis")

    def supervise(self) -> None:
        if self._nodes:
            self._nodes.answer()
        super().supervise()

    def stop(self) -> None:
        super().stop()
        if self._nodes:
            self._nodes.close()

    def _spawn(self, worker_id: str) -> WorkerHandle:
        if not self._nodes:
            return super()._spawn(worker_id)
        return self._nodes.start(self.hub, worker_id, self._assign(worker_id))


run_router = partial(main.run_router, kind=PipelineFleet, summary=summarize)
