"""Whether a launch asks for one of SGLang's own drafters, and the flags that go with that."""

import os
from collections.abc import Iterator
from typing import Any

from sglang_nebula.compat.algorithm import NAME, most_draft_tokens
from sglang_nebula.compat.configs import read_draft_config
from sglang_nebula.compat.flags import flag_name, resolved
from sglang_nebula.launch.pooled_heads import KINDS
from sglang_nebula.launch.settings import lease_rounds

# The first of these that a checkpoint's architecture has in its name.
_BY_ARCHITECTURE = {
    "dspark": "DSPARK",
    "dflash": "DFLASH",
    "eagle3": "EAGLE3",
    "eagle": "EAGLE",
    **dict.fromkeys(("nextn", "mtp", "gemma4assistant", "gemma4unifiedassistant"), "NEXTN"),
}
_REFUSED = {
    "our sampler chooses the tokens, and a proposal passes only if it is one of them": (
        *("speculative_accept_threshold_", "speculative_use_rejection_sampling", "speculative_use_block_verification"),
    ),
    "SGLang's drafter runs inside the targets here, and chooses its own batches and depth": (
        *("nebula_drafter", "nebula_depth", "nebula_selective", "nebula_overlap", "nebula_target_batch"),
        *("nebula_draft_",),
    ),
    "it needs plain steps, which a target with one of SGLang's drafters does not take": (
        *("enable_custom_logit_processor", "enable_return_hidden_states", "return_hidden_states_mode"),
    ),
    "it reads a hidden state of the target, as the head does": ("nebula_length_predictor",),
}


def stock_algorithm(args: Any) -> str | None:
    """SGLang's name for it, or None if the draft is for our own drafters: an ordinary model that proposes a chain."""
    name = args.speculative_algorithm and str(args.speculative_algorithm).upper()
    has_model = args.nebula_drafter != "ngram"
    if not name and args.speculative_draft_model_path and has_model:
        architecture = "".join(read_draft_config(args).get("architectures") or ()).lower()
        name = next((each for part, each in _BY_ARCHITECTURE.items() if part in architecture), None)
    if name in (None, "STANDALONE", NAME) and has_model:
        return None if args.speculative_eagle_topk in (None, 1) else "STANDALONE"
    return str(name) if name else None


def stock_faults(algorithm: str, given: dict[str, Any]) -> Iterator[str]:
    def fault(what: str, reason: str) -> str:
        return f"{what} is not supported with --speculative-algorithm {algorithm}; {reason}"

    if "nebula_profile" in given and algorithm not in KINDS:
        yield fault("--nebula-profile", "its costs are measured as it starts, so leave it out")
    for name, value in given.items():
        for reason, names in _REFUSED.items():
            if name.startswith(names) and (name != "nebula_draft_placement" or value == "pool"):
                yield fault(
                    flag_name(name) + " pool" * (name == "nebula_draft_placement"),
                    f"{reason}. Leave it out, or use a draft model",
                )
    if lease_rounds(given) == 1:
        yield fault("a lease of one round", "each lease begins with a prefill, so raise --nebula-lease-rounds")
    if os.environ.get("SGLANG_RAGGED_VERIFY_MODE") == "compact":
        yield fault(
            "SGLANG_RAGGED_VERIFY_MODE=compact",
            "it accepts inside a CUDA graph, before our sampler has chosen. Unset it",
        )


def num_proposals(args: Any) -> int:
    """In a round. UNO's draft also gives a token of the target's, which counts as a proposal that passes."""
    return int(args.speculative_num_draft_tokens - (args.speculative_algorithm != "UNO"))


def most_proposals(server_args: Any) -> int:
    """The slots that a round may write, after the last committed token's. A tree's drafts can outnumber its nodes."""
    args = resolved(server_args)
    drafted = (args.speculative_num_steps or 1) * (args.speculative_eagle_topk or 1)
    return max(drafted, most_draft_tokens(server_args), num_proposals(args) + 1)
