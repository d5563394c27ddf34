"""Looks over an existing cluster, from a child process, so that the caller never becomes one of its drivers."""

import logging
import os
import pickle
import select
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

from sglang_nebula.cluster.processes import spawn_for_reply, stop

TIMEOUT_S = 60.0


class Machine(NamedTuple):
    """A Ray node."""

    address: str
    is_here: bool
    resources: dict[str, float]
    gpu_bytes: int = 0  # of its smallest
    missing_paths: tuple[str, ...] = ()
    problem: str | None = None  # why it can run no worker


class SurveyError(RuntimeError):
    pass


def existing_cluster() -> str | None:
    """The address in RAY_ADDRESS, or that of the cluster that `ray start` last joined this machine to."""
    from ray._private.services import get_ray_address_from_environment

    address = get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    return None if address in (None, "local") else str(address)


def survey(address: str, paths: Sequence[str]) -> list[Machine]:
    with spawn_for_reply(f"{__name__}:run_survey", (address, paths), os.environ) as (process, reply):
        try:
            if not select.select([reply], [], [], TIMEOUT_S)[0]:
                raise SurveyError(f"it did not answer within {TIMEOUT_S:g} s")
            result: list[Machine] | str = pickle.load(reply)
        except EOFError:
            raise SurveyError("Ray ended the process that was connecting to it") from None
        finally:
            stop(process)
    if isinstance(result, str):
        raise SurveyError(result)
    return result


def run_survey(argument: tuple[str, Sequence[str]], reply: int) -> None:
    result: list[Machine] | str
    try:
        result = _ask_nodes(*argument)
    except Exception as error:
        result = str(error) or repr(error)
    with open(reply, "wb") as file:
        pickle.dump(result, file)


def _ask_nodes(address: str, paths: Sequence[str]) -> list[Machine]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    here, versions = ray.get_runtime_context().get_node_id(), _versions()
    nodes = {
        each["NodeID"]: Machine(each["NodeManagerAddress"], each["NodeID"] == here, each["Resources"])
        for each in ray.nodes()
        if each["Alive"]
    }
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_inspect)
    answers = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote(
            machine, paths, versions
        )
        for node_id, machine in nodes.items()
    ]
    machines, (answered, _) = [], ray.wait(answers, num_returns=len(answers), timeout=TIMEOUT_S / 2)
    for machine, answer in zip(nodes.values(), answers, strict=True):
        try:
            machines.append(ray.get(answer) if answer in answered else machine._replace(problem="does not answer"))
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            machines.append(machine._replace(problem=f"cannot run sglang-nebula[ray] ({reason})"))
    ray.shutdown()
    return machines


def _versions() -> str:
    return " and ".join(f"{name} {version(name)}" for name in ("sglang-nebula", "sglang"))


def _inspect(machine: Machine, paths: Sequence[str], versions: str) -> Machine:
    """Runs on the node."""
    if _versions() != versions:
        return machine._replace(problem=f"has {_versions()}, not {versions}")
    if not find_spec("nixl_cu13"):
        return machine._replace(problem="has no NIXL: install sglang-nebula[ray] there")
    missing = tuple(path for path in paths if not os.path.exists(path))
    return machine._replace(gpu_bytes=_smallest_gpu() if machine.resources.get("GPU") else 0, missing_paths=missing)


def _smallest_gpu() -> int:
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return int(min(pynvml.nvmlDeviceGetMemoryInfo(each).total for each in handles))
