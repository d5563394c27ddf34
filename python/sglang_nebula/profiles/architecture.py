"""What a model's kind of attention means for its memory, and for the cost of long contexts."""

from msgspec.structs import replace

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.profiles.format import Architecture, ModelProfile, PairProfile
from sglang_nebula.profiles.scaling import model_of
from sglang_nebula.protocol.stage import Stage

# SGLang's defaults: the rows of sliding-window layers, and the memory for states, as shares of full attention's.
WINDOW_RATIO, STATE_RATIO = 0.8, 0.9
STATES_CACHED = 5  # for each running request, as SGLang wants: its own, two checkpoints to come, and two past ones
_TIMED_CONTEXT = 1024  # before a token of a prefill that was measured, on average


def kv_copies(architecture: Architecture | None, ranks: int) -> float:
    return max(ranks / architecture.kv_heads, 1.0) if architecture and architecture.kv_heads else 1.0


def bytes_per_slot(architecture: Architecture | None, kv_bytes_per_token: int, ranks: int) -> int:
    """The memory, on all ranks, for each token that a pool holds."""
    if architecture is None:
        return kv_bytes_per_token
    dropped = architecture.window_share * (1 - WINDOW_RATIO) * architecture.drops_past_window
    share = (1 - dropped) * (1 + STATE_RATIO * bool(architecture.state_bytes))
    return max(round(kv_bytes_per_token * share * kv_copies(architecture, ranks)), 1)


def slot_bytes(model: ModelProfile) -> int:
    return bytes_per_slot(model.architecture, model.kv_bytes_per_token, model.devices)


def most_states(model: ModelProfile, kv_tokens: int, depth: int) -> int | None:
    """The requests that a recurrent model can run. A verification notes the state after each token."""
    if not (model.architecture and model.architecture.state_bytes):
        return None
    room = kv_tokens * slot_bytes(model) * STATE_RATIO / (1 + STATE_RATIO)
    return max(int(room / model.architecture.state_bytes / (STATES_CACHED + (depth and depth + 1))), 1)


def active_parameters(architecture: Architecture) -> float:
    return architecture.parameters * (1 - architecture.expert_share * (1 - architecture.routed_share))


def at_context(costs: Profile, pair: PairProfile, stage: Stage, context: int, attended: float) -> Profile:
    """For requests that step at about `context` tokens, and whose prompts' tokens have `attended` before them.

    A step reads only a window of some layers' KV, and reads and writes a state whatever the length. A prefill's
    attention grows with the tokens that came before.
    """
    model = model_of(pair, stage)
    if (shape := model.architecture) is None:
        return costs

    def seen(length: float) -> float:
        return (1 - shape.window_share) * length + shape.window_share * min(length, shape.window)

    read = seen(context) + 2 * shape.state_bytes / model.kv_bytes_per_token
    further = max(seen(attended) - (0 if pair.origin == "estimated" else _TIMED_CONTEXT), 0)
    slowdown = 1 + further * shape.attention_width / active_parameters(shape)
    return replace(
        costs,
        seconds_per_context_token=costs.seconds_per_context_token * read / context,
        prefill=Curve(costs.prefill.sizes, tuple(slowdown * each for each in costs.prefill.seconds)),
    )
