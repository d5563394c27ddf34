"""What SGLang's own drafters need on our CPU platform. It is there so that they can be tested, and is not fast."""

from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator

from sglang_nebula.compat.cpu.attention import CpuAttentionBackend, Group, Reach
from sglang_nebula.compat.cpu.interpreter import interpret_kernels
from sglang_nebula.compat.cpu.platform import ATTENTION_BACKEND
from sglang_nebula.compat.hooks import install_hooks


def prepare() -> None:
    """SGLang has a Triton kernel for each step of a round, and Triton's interpreter runs those on a CPU."""
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.lora.backend.uno_cublas_backend import UnoCublasLoRABackend

    interpret_kernels()
    spec_tree._is_xpu = cache_locs._is_xpu = True  # for which it has Triton's kernels in place of CUDA's
    torch.Tensor.record_stream = lambda self, stream: None  # type: ignore[method-assign, assignment]
    with patch("sglang.srt.utils.is_xpu", lambda: True):  # or it would import a CUDA library
        import_module("sglang.kernels.ops.speculative.reconstruct_tree")
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    UnoCublasLoRABackend.supports_lora_a_overlap = False  # it would open a CUDA stream
    install_hooks(_HOOKS)


class _DraftStep(CpuAttentionBackend):
    """One pass of a round's drafting. Each branch of a request's tree has slots for all steps, after the context's."""

    def __init__(self, runner: Any, step: int, steps: int, branches: int) -> None:
        super().__init__(runner)
        self._own = (torch.arange(branches)[:, None] * steps + torch.arange(step + 1)).unbind()

    def _make_groups(self, reach: Reach) -> list[Group]:
        table = self.req_to_token_pool.req_to_token
        groups: list[Group] = []
        for row, _, _, end in self.runs:
            for own in self._own:
                slots = table[row, torch.cat((torch.arange(end), end + own))].long()
                slots = slots[-reach.window - 1 :] if reach.window else slots
                groups.append(Group(torch.tensor([len(groups)]), slots, torch.zeros(1, 1, 1, len(slots))))
        return groups


class _DraftSteps:
    def __init__(self, factory: Any) -> None:
        steps = factory.speculative_num_steps
        self.attn_backends = [
            _DraftStep(factory.draft_model_runner, each, steps, factory.topk) for each in range(steps)
        ]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for each in self.attn_backends:
            each.init_forward_metadata(forward_batch)


def _with_own_embeddings(original: Any, model: Any, tokens: Any, positions: Any, batch: Any, **options: Any) -> Any:
    """SGLang rounds them to bfloat16, whatever the model's type."""
    return original(model, tokens, positions, batch, **options | {"input_embeds": batch.input_embeds})


def _as_if_on_cuda(original: Any, *args: Any, **options: Any) -> Any:
    """UNO's tree is built by Triton's kernels and FlashInfer's top-k, after a check of the device."""
    top_k = patch(
        "sglang.kernels.ops.speculative.uno_tree._flashinfer_top_k", lambda values, count, **_: values.topk(count)
    )
    with top_k, patch.object(torch.Tensor, "is_cuda", True):
        return original(*args, **options)


_HOOKS: dict[str, Callable[..., Any]] = {
    "speculative.uno_worker_v2.build_uno_tree_proposal": _as_if_on_cuda,
    "models.dflash.DFlashDraftModel.forward": _with_own_embeddings,
    "speculative.draft_worker_common.resolve_draft_worker_attention_backend": lambda *args, **options: (
        ATTENTION_BACKEND
    ),
    "speculative.draft_utils.DraftBackendFactory.create_decode_backend": lambda original, factory: _DraftSteps(factory),
    "speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend": lambda original, factory: (
        CpuAttentionBackend(factory.draft_model_runner)
    ),
}
