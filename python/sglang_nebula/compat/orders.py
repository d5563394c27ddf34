"""SGLang's calls to a Scheduler about adapters, weights, memory and profiling, as orders for all targets."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers import io_struct as messages
from sglang.srt.utils import MultiprocessingSerializer

from sglang_nebula.cluster.sockets import MAX_FRAME_BYTES
from sglang_nebula.policy.router.updates import Effect, Order
from sglang_nebula.protocol.workers import Answer

logger = logging.getLogger(__name__)

_EFFECTS = {
    messages.LoadLoRAAdapterReqInput: Effect.LOADS_ADAPTER,
    messages.LoadLoRAAdapterFromTensorsReqInput: Effect.LOADS_ADAPTER,
    messages.UnloadLoRAAdapterReqInput: Effect.UNLOADS_ADAPTER,
    messages.UpdateWeightFromDiskReqInput: Effect.READS_WEIGHTS,
    messages.BeginWeightUpdateReqInput: Effect.BEGINS_UPDATE,
    messages.UpdateWeightsFromTensorReqInput: Effect.RECEIVES_WEIGHTS,
    messages.UpdateWeightsFromDistributedReqInput: Effect.RECEIVES_WEIGHTS,
    messages.UpdateWeightsFromIPCReqInput: Effect.RECEIVES_WEIGHTS,
    messages.EndWeightUpdateReqInput: Effect.ENDS_UPDATE,
    messages.ReleaseMemoryOccupationReqInput: Effect.RELEASES,
    messages.ResumeMemoryOccupationReqInput: Effect.RESUMES,
    **dict.fromkeys(
        (
            *(messages.InitWeightsUpdateGroupReqInput, messages.DestroyWeightsUpdateGroupReqInput),
            *(messages.GetWeightsByNameReqInput, messages.CheckWeightsReqInput),
            *(messages.ProfileReq, messages.ExpertDistributionReq, messages.ClearHiCacheReqInput),
            *(messages.AttachHiCacheStorageReqInput, messages.DetachHiCacheStorageReqInput),
        ),
        Effect.NONE,
    ),
}


def is_for_all_targets(message: Any) -> bool:
    return type(message) in _EFFECTS


def orders_for(
    message: Any, ranks: int, answer: Callable[[Any], None], relabel: Callable[[str], None]
) -> Iterator[Order]:
    """`ranks` are those of one target. `answer` gets SGLang's answer, once all of the orders have ended."""
    effect, version = _EFFECTS[type(message)], getattr(message, "weight_version", None)

    def end(result: Answer) -> None:
        if result.error:
            logger.error("%s has failed: %s", type(message).__name__, result.error)
        elif version is not None:
            relabel(version)
        answer(_output_of(message, result))

    if effect in (Effect.RELEASES, Effect.RESUMES):
        # One at a time, in SGLang's order.
        tags = [tag for tag in GPU_MEMORY_ALL_TYPES if tag in (message.tags or GPU_MEMORY_ALL_TYPES)]
        for tag in tags if effect is Effect.RELEASES else reversed(tags):
            yield Order(partial(_bodies, replace(message, tags=[tag]), ranks), _ignore, effect, tag)
        yield Order(lambda targets: (), end, Effect.RESUMES)  # of nothing, so it ends as soon as its turn comes
        return
    order = Order(partial(_bodies, message, ranks), end, effect, getattr(message, "lora_id", None) or "")
    if effect is Effect.LOADS_ADAPTER:
        unload = messages.UnloadLoRAAdapterReqInput(lora_name=message.lora_name, lora_id=message.lora_id)
        order.undo = Order(partial(_bodies, unload, ranks), _ignore)
    yield order


def _ignore(result: Answer) -> None:
    if result.error:
        logger.warning("A call to all targets has failed: %s", result.error)


def _bodies(message: Any, ranks: int, targets: Sequence[str]) -> list[bytes]:
    """Raises ValueError."""
    if getattr(message, "selector", None) == "draft":
        raise ValueError("the draft model's weights cannot be updated with --spec-mode")
    if hasattr(message, "flush_cache"):  # the router sees to the caches, and to the labels of replies
        message = replace(message, flush_cache=False, weight_version=None)
    if isinstance(message, messages.LoadLoRAAdapterFromTensorsReqInput):
        message = replace(message, serialized_named_tensors=[_by_value(message.serialized_named_tensors[0])] * ranks)
    bodies = [pickle.dumps(_for_target(message, ranks, targets, index)) for index in range(len(targets))]
    if max(map(len, bodies), default=0) > MAX_FRAME_BYTES // 2:
        raise ValueError(f"it has more than {MAX_FRAME_BYTES >> 21} MiB: send it in parts, or from disk")
    return bodies


def _for_target(message: Any, ranks: int, targets: Sequence[str], index: int) -> Any:
    match message:
        case messages.InitWeightsUpdateGroupReqInput():
            if message.rank_offset + len(targets) * ranks > message.world_size:
                raise ValueError(f"world_size must count {ranks} ranks for each of the {len(targets)} targets")
            return replace(message, rank_offset=message.rank_offset + index * ranks)
        case messages.UpdateWeightsFromTensorReqInput() if len(message.serialized_named_tensors) > ranks:
            if len(message.serialized_named_tensors) < len(targets) * ranks:
                raise ValueError(f"serialized_named_tensors must be for {ranks} ranks, or for those of all targets")
            return replace(message, serialized_named_tensors=message.serialized_named_tensors[index * ranks :][:ranks])
        case messages.ProfileReq():  # or all would write the same files
            return replace(message, profile_id=f"{message.profile_id}-{targets[index]}")
    return message


def _by_value(payload: bytes) -> bytes:
    """Tensors arrive as handles to their sender's memory, which a target that starts later could not open."""
    try:
        return pickle.dumps(MultiprocessingSerializer.deserialize(payload))
    except Exception as error:
        raise ValueError(f"cannot read the adapter's tensors, which must be on the CPU: {error}") from error


def _output_of(message: Any, result: Answer) -> Any:
    is_lora = hasattr(message, "lora_id")
    kind = (
        messages.LoRAUpdateOutput
        if is_lora
        else getattr(messages, type(message).__name__.removesuffix("Input") + "Output")
    )
    if result.body:
        return msgspec.msgpack.decode(result.body, type=kind)  # never a pickle: it may come from another machine
    return plain_output(kind, result.error)


def plain_output(kind: Any, error: str | None) -> Any:
    """One of SGLang's answers that says no more than whether the call has failed, and why."""
    values = {"success": error is None, "message": error or "", "error_message": error}
    wanted = (each for each in msgspec.structs.fields(kind) if each.required or each.name in values)
    return kind(**{each.name: values.get(each.name) for each in wanted})
