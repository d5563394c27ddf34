"""CUDA graphs: what SGLang needs in order to capture our passes and to replay draft steps back to back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_nebula.compat.algorithm import NebulaAlgorithm, algorithm_flags

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)


def verify_input(width: int, tokens: torch.Tensor | None = None, positions: torch.Tensor | None = None) -> Any:
    """Describes a causal chain of `width` tokens a request, which every supported backend runs without a mask."""
    return DFlashVerifyInput(
        draft_token=tokens,
        positions=positions,
        draft_token_num=width,
        custom_mask=None,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )


def _capture_input(original: Callable[..., Any], graph_runner: Any, num_tokens: int) -> Any:
    if isinstance(graph_runner.model_runner.spec_algorithm, NebulaAlgorithm):
        return verify_input(graph_runner.captured_req_width)
    return original(graph_runner, num_tokens)


def _warm_up_input(
    original: Callable[..., Any], spec_algorithm: Any, custom_mask: Any, num_tokens_per_req: int, is_draft_worker: bool
) -> Any:
    if isinstance(spec_algorithm, NebulaAlgorithm):
        return verify_input(num_tokens_per_req)
    return original(spec_algorithm, custom_mask, num_tokens_per_req, is_draft_worker)


# Both return None for an algorithm from a plugin.
HOOKS: dict[str, Callable[..., Any]] = {
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info": _capture_input,
    "speculative.spec_info.create_dummy_verify_input": _warm_up_input,
}


class GraphSet:
    """An attention backend and graphs for a target's passes of one width, which its runner has within a `with` block.

    Those that SGLang gave it can only verify, and only at the `largest` width. A width of 1 is a decode pass.
    """

    def __init__(self, runner: Any, width: int, largest: int) -> None:
        algorithm = runner.spec_algorithm if width > 1 else SpeculativeAlgorithm.NONE
        # Each is an object's attribute, with the value that it does not have at present.
        self._parts: list[list[Any]] = [[runner, name, None] for name in ("attn_backend", "decode_cuda_graph_runner")]
        self._parts.append([runner, "spec_algorithm", algorithm])
        if lora := runner.lora_manager:  # a capture replaces the tensors from which graphs read each token's adapter
            lora.lora_backend.resize_cuda_graph_moe_buffers = lambda tokens: False  # earlier graphs use all of those
            self._parts += [
                [owner, name, value]
                for owner in (lora, lora.lora_backend)
                for name, value in vars(owner).items()
                if "cuda_graph" in name and "prefill" not in name and not callable(value)
            ]
        # Up to the rows of the largest verification, which is what SGLang's shared buffer of logits holds.
        config = get_exec().graph.cuda_graph_config
        given = config.decode.bs or ()
        most = max(given, default=0) * largest // width
        # Each size takes 8 MiB with FlashInfer, so only plain steps get all those that SGLang would capture.
        sizes = sorted({*(given if width == 1 else ()), *(each for each in _SIZES if each < most), most} - {0})
        settings = algorithm_flags(width - 1)
        with (
            self,
            get_spec().override(**(settings if width > 1 else dict.fromkeys(settings))),
            get_exec().graph.override(cuda_graph_config=replace(config, decode=replace(config.decode, bs=sizes))),
        ):
            runner.attn_backend = runner._get_attention_backend()
            runner.kv_index_translator.bind_and_verify_backends([runner.attn_backend])
            earlier = dict(runner.graph_memory_usage)
            runner.init_decode_cuda_graph()  # which reports its memory in place of that of the earlier graphs
            for phase in ("decode", "target_verify"):
                runner.graph_memory_usage[phase] = runner.graph_memory_usage.get(phase, 0.0) + earlier.get(phase, 0.0)

    def _swap(self, *exception: object) -> None:
        for part in self._parts:
            owner, name, value = part
            part[2] = getattr(owner, name)
            setattr(owner, name, value)

    __enter__ = __exit__ = _swap


class PlanBuffers:
    """Gives each pass in flight its own copy of FlashInfer's pinned planning buffer.

    FlashInfer writes a pass's plan to that buffer and uploads it asynchronously. We queue passes without
    waiting, so with one buffer a pass could overwrite a plan that the device has not yet read. The other
    backends plan on the device.
    """

    def __init__(self, attention_backend: Any, steps: int, *, verifies: bool = False) -> None:
        """At most `steps` of its decode graphs, or of its verify graphs, are replayed between two waits."""
        name = f"{'prefill' if verifies else 'decode'}_cuda_graph_metadata"
        self._wrappers = [
            (place, wrapper)
            for backend in _backends_within(attention_backend)
            for captured in getattr(backend, name, {}).values()
            for place, wrapper in enumerate(captured if isinstance(captured, list) else [captured])
            if hasattr(wrapper, "_pin_memory_int_workspace_buffer")
        ]
        # A model with a sliding window plans twice for each pass.
        self._buffers = [
            [torch.empty_like(buffer, pin_memory=buffer.is_pinned()) for _ in range(steps)]
            for buffer in {place: each._pin_memory_int_workspace_buffer for place, each in self._wrappers}.values()
        ]

    def rotate(self) -> None:
        """Call before each step."""
        for buffers in self._buffers:
            buffers.append(buffers.pop(0))
        for place, wrapper in self._wrappers:
            wrapper._pin_memory_int_workspace_buffer = self._buffers[place][0]


def _backends_within(backend: Any) -> list[Any]:
    """One may pass some layers, or some kinds of pass, on to others."""
    inner = filter(None, (getattr(backend, f"{role}_backend", None) for role in ("full_attn", "prefill", "decode")))
    return [backend, *(each for own in inner if not isinstance(own, str) for each in _backends_within(own))]
