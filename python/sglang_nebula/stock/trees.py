"""Our sampler's choices along a tree of proposals."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from sglang_nebula.sampling.sampler import Sampler


class Proposed(NamedTuple):
    """The input of a verification, `[requests, nodes]` each. Node 0 is the last committed token."""

    tokens: torch.Tensor
    # Of a tree, with -1 for none. In a chain, each node follows the one before.
    first_child: torch.Tensor | None = None
    next_sibling: torch.Tensor | None = None
    height: int = 0  # the most nodes on a path

    def under_new_root(self) -> "Proposed":
        """With a node before the first, which is its only child."""
        tokens = torch.cat((self.tokens[:, :1], self.tokens), 1)
        if self.first_child is None or self.next_sibling is None:
            return Proposed(tokens)
        links = (
            pad(each + (each >= 0), (1, 0), value=own) for each, own in ((self.first_child, 1), (self.next_sibling, -1))
        )
        first_child, next_sibling = links
        return Proposed(tokens, first_child, next_sibling, self.height + 1)


class Path(NamedTuple):
    """`[requests, height]` each. A request's columns mean nothing after the first whose token no child has."""

    nodes: torch.Tensor
    tokens: torch.Tensor  # chosen after each node
    logits: torch.Tensor  # from which they were, as the sampler has adjusted them
    is_reached: torch.Tensor


def walk(logits: torch.Tensor, tree: Proposed, sampler_after: Callable[[torch.Tensor], Sampler]) -> Path:
    """From the root, choose a token and go to the child that has it. `sampler_after` takes the tokens so far."""
    requests, children = torch.arange(len(logits), device=logits.device), _children(tree)
    node, is_reached = torch.zeros_like(requests), torch.ones_like(requests, dtype=torch.bool)
    chosen: list[torch.Tensor] = []
    steps = []
    for _ in range(tree.height):
        own, before = logits[requests, node].float(), torch.stack(chosen, 1) if chosen else tree.tokens[:, :0]
        chosen.append(sampler_after(before).choose(own, chosen))
        steps.append((node, chosen[-1], own, is_reached))
        options = children[requests, node]
        matches = (options >= 0) & (tree.tokens.gather(1, options.clamp(min=0)) == chosen[-1][:, None])
        node = options.gather(1, matches.int().argmax(1, keepdim=True))[:, 0].clamp(min=0)
        is_reached = is_reached & matches.any(1)
    return Path(*(torch.stack(each, 1) for each in zip(*steps, strict=True)))


def _children(tree: Proposed) -> torch.Tensor:
    """`[requests, nodes, any]`, in order, and padded with -1. Each pass doubles the siblings that it has followed."""
    assert tree.first_child is not None
    assert tree.next_sibling is not None

    def follow(links: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
        return torch.where(nodes < 0, nodes, links.gather(1, nodes.clamp(min=0).flatten(1)).view_as(nodes))

    children, links = tree.first_child.long()[..., None], tree.next_sibling.long()
    while children.shape[2] < tree.tokens.shape[1] - 1:
        children, links = torch.cat((children, follow(links, children)), 2), follow(links, links)
    return children
