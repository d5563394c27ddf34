"""The masks of a grammar along a chain of proposals. The grammar is left as it was."""

from collections.abc import Sequence
from typing import Any


def masks_along(grammar: Any, proposals: Sequence[int], vocab_size: int) -> list[bytes]:
    """The allowed tokens, a bit each, at the next position and after each proposal.

    The list stops where the grammar ends, or at a proposal that it forbids, which the target cannot accept.
    """
    table = grammar.allocate_vocab_mask(vocab_size=vocab_size, batch_size=len(proposals) + 1, device="cpu")
    masks: list[bytes] = []
    advanced = 0
    while table is not None and not grammar.is_terminated():
        grammar.fill_vocab_mask(table, advanced)
        masks.append(table[advanced].numpy().tobytes())
        if advanced == len(proposals) or not _allows(masks[-1], proposals[advanced]):
            break
        grammar.accept_token(proposals[advanced])
        advanced += 1
    if advanced:
        grammar.rollback(advanced)
    return masks


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
