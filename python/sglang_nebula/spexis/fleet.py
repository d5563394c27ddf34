"""The stages' processes, which the fleet runs as the ranks of one worker."""

import time
from collections.abc import Iterator, Mapping

from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.policy.router.supervisor import ResizeError
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.workers import Heartbeat, Pass, Ready
from sglang_nebula.router.fleet import Fleet, local_site
from sglang_nebula.router.status import Gauges, Status, describe
from sglang_nebula.spexis.messages import Guessed, Report, Step
from sglang_nebula.spexis.scheduler import PipelineScheduler, Verdict
from sglang_nebula.spexis.settings import of_pipeline


class PipelineFleet(Fleet[Report]):
    def __init__(self, deployment: Deployment, environment: Mapping[str, str], directory: str) -> None:
        site = local_site(deployment, environment)
        self.pipeline = PipelineScheduler(of_pipeline(deployment.policy), deployment.arena_tokens)
        super().__init__(deployment, site, self.pipeline, Report | Ready | Heartbeat, environment, directory)

    def add(self, stage: Stage, gpu: int | None) -> str:
        raise ResizeError("adding a worker is not supported with --spec-mode spexis")

    def send(self, step: Step) -> None:
        assert self.pipeline.worker
        for rank in range(self.deployment.stages[TARGET].ranks):
            self.hub.send(self.pipeline.worker.name, step, rank)

    def verdicts(self) -> Iterator[list[Verdict]]:
        """Pass each report that has arrived to the scheduler, and yield what came of it."""
        for worker_id, report in self.receive():
            # The status and the trace show the pipeline by its first stage.
            if isinstance(report, Guessed) and (step := self.pipeline.in_flight.get(report.step)):
                now, size = time.monotonic(), len(step.rows)
                self.reports.timeline.add(Pass(worker_id, TARGET, now - report.seconds, now, size, step.load.rounds))
            if verdicts := self.pipeline.receive(report):
                yield verdicts

    def describe(self, *, queued: int, tokens_in_use: int) -> Status:
        pipeline = self.pipeline
        gauges = Gauges(
            active=len(pipeline.requests),
            queued=queued,
            parked=0,
            host_tokens_in_use=tokens_in_use,
            pool_depths={DRAFT: 0, TARGET: pipeline.num_ready},
            counters=pipeline.counters,
            drop_share=pipeline.selector.share,
        )
        status = describe(self, gauges)
        # The coordinator hands out the slots, so the stages' heartbeats do not count them.
        for worker in status["workers"]:
            worker["kv_tokens_in_use"] = tokens_in_use if pipeline.worker else 0
        return status
