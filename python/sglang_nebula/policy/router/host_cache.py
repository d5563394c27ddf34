"""The router's index of one host arena: which block holds which tokens, and which blocks may be reused.

Committed KV never changes, so blocks are only appended to. A block can be read as far as it is valid even while its
writer goes on. The arena is a cache: a request that finds no free block runs all the same, and is recomputed if it
moves.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from sglang_nebula.protocol.leases import BLOCK_TOKENS, HostKv
from sglang_nebula.protocol.tokens import TOKEN_BYTES, Tokens


class PrefixHashes:
    """For each block of one token sequence, a hash of all that comes before it."""

    __slots__ = ("_hashes",)

    def __init__(self, namespace: str) -> None:
        self._hashes = [blake2b(namespace.encode(errors="surrogatepass"), digest_size=16).digest()]

    def before(self, block: int, tokens: Tokens) -> bytes:
        hashes = self._hashes
        while len(hashes) <= block:
            end = len(hashes) * BLOCK_TOKENS
            hashes.append(blake2b(hashes[-1] + tokens[end - BLOCK_TOKENS : end].tobytes(), digest_size=16).digest())
        return hashes[block]

    def truncate(self, num_tokens: int) -> None:
        del self._hashes[num_tokens // BLOCK_TOKENS + 1 :]


@dataclass(eq=False, slots=True)
class Block:
    id: int
    prefix: bytes = b""
    content: bytes = b""  # the tokens whose KV is valid
    writer: str | None = None  # the worker that wrote it last, whose device probably has it too
    has_writer: bool = False
    users: int = 0


@dataclass(slots=True)
class Match:
    whole: list[Block] = field(default_factory=list)
    partial: Block | None = None
    num_tokens: int = 0

    @property
    def worker(self) -> str | None:
        """One that is likely to have these tokens on its device, if there are enough of them to matter."""
        return self.whole[-1].writer if self.whole else None


@dataclass(eq=False, slots=True)
class Reservation:
    """One lease's blocks. None is reused until its worker can no longer touch it."""

    blocks: list[Block]
    num_host_tokens: int
    first_own: int  # the blocks before this one are shared, and full
    borrowed: Block | None = None
    num_borrowed_tokens: int = 0

    def describe(self) -> HostKv:
        borrowed = self.borrowed.id if self.borrowed else 0
        return HostKv([block.id for block in self.blocks], self.num_host_tokens, borrowed, self.num_borrowed_tokens)


class HostCache:
    def __init__(self, num_tokens: int) -> None:
        self._capacity = num_tokens // BLOCK_TOKENS
        self._blocks: list[Block] = []
        self._empty: list[Block] = []
        self._unused: OrderedDict[Block, None] = OrderedDict()  # cached, the least recently used first
        self._by_prefix: dict[bytes, list[tuple[bytes, int]]] = {}  # contents and ids, sorted

    @property
    def num_used_tokens(self) -> int:
        return (len(self._blocks) - len(self._empty) - len(self._unused)) * BLOCK_TOKENS

    @property
    def num_evictable_tokens(self) -> int:
        return len(self._unused) * BLOCK_TOKENS

    def match(self, hashes: PrefixHashes, tokens: Tokens) -> Match:
        """The longest cached prefix, to the token. It leaves out the last token, whose logits are needed."""
        match, limit = Match(), len(tokens) - 1
        while self._by_prefix and match.num_tokens < limit:
            if not (siblings := self._by_prefix.get(hashes.before(len(match.whole), tokens))):
                break
            wanted = tokens[match.num_tokens : min(match.num_tokens + BLOCK_TOKENS, limit)].tobytes()
            # In a sorted list, the longest common prefix is with a neighbour.
            place = bisect_left(siblings, (wanted,))
            neighbours = siblings[max(place - 1, 0) : place + 1]
            count, block_id = max((_num_common(wanted, content), each) for content, each in neighbours)
            match.num_tokens += count
            if count < BLOCK_TOKENS:
                match.partial = self._blocks[block_id] if count else None
                break
            match.whole.append(self._blocks[block_id])
        return match

    def reserve(self, match: Match) -> Reservation:
        reservation = Reservation(match.whole[:], len(match.whole) * BLOCK_TOKENS, len(match.whole))
        for block in match.whole:
            self._use(block)
        if partial := match.partial:
            self._use(partial)
            count = match.num_tokens % BLOCK_TOKENS
            if len(partial.content) == count * TOKEN_BYTES and not partial.has_writer:
                partial.has_writer = True
                reservation.blocks.append(partial)
                reservation.num_host_tokens += count
            else:
                reservation.borrowed, reservation.num_borrowed_tokens = partial, count
        return reservation

    def grow(self, reservation: Reservation, num_tokens: int) -> list[int]:
        """Add blocks for that many tokens in all, as far as there are any. Returns their ids."""
        added = []
        while len(reservation.blocks) * BLOCK_TOKENS < num_tokens and (block := self._take_block()):
            block.users, block.has_writer = 1, True
            reservation.blocks.append(block)
            added.append(block.id)
        return added

    def publish(
        self, reservation: Reservation, hashes: PrefixHashes, tokens: Tokens, num_host_tokens: int, worker: str
    ) -> None:
        """The copies of these positions have ended, so other requests may read them."""
        end = min(num_host_tokens, len(reservation.blocks) * BLOCK_TOKENS)
        if end <= reservation.num_host_tokens:
            return
        for index in range(reservation.num_host_tokens // BLOCK_TOKENS, -(-end // BLOCK_TOKENS)):
            block = reservation.blocks[index]
            self._unindex(block)
            block.prefix, block.writer = hashes.before(index, tokens), worker
            block.content = tokens[index * BLOCK_TOKENS : min((index + 1) * BLOCK_TOKENS, end)].tobytes()
            insort(self._by_prefix.setdefault(block.prefix, []), (block.content, block.id))
        reservation.num_host_tokens = end

    def release(self, reservation: Reservation) -> None:
        """Later blocks are released first, and so evicted first: they are useless without the earlier ones."""
        for block in reservation.blocks[reservation.first_own :]:
            block.has_writer = False
        for block in filter(None, (reservation.borrowed, *reversed(reservation.blocks))):
            block.users -= 1
            if not block.users and block.content:
                self._unused[block] = None
            elif not block.users:
                self._empty.append(block)
        reservation.blocks, reservation.borrowed = [], None

    def clear(self) -> None:
        """Forget all contents. Blocks that a fenced worker may still write stay reserved."""
        for block in self._blocks:
            block.content = b""
        self._by_prefix.clear()
        self._empty += self._unused
        self._unused.clear()

    def _use(self, block: Block) -> None:
        if not block.users:
            del self._unused[block]
        block.users += 1

    def _take_block(self) -> Block | None:
        if self._empty:
            return self._empty.pop()
        if len(self._blocks) < self._capacity:
            self._blocks.append(Block(len(self._blocks)))
            return self._blocks[-1]
        if not self._unused:
            return None
        block, _ = self._unused.popitem(last=False)
        self._unindex(block)
        return block

    def _unindex(self, block: Block) -> None:
        if block.content:
            siblings = self._by_prefix[block.prefix]
            del siblings[bisect_left(siblings, (block.content, block.id))]
            if not siblings:
                del self._by_prefix[block.prefix]
            block.content = b""


def _num_common(first: bytes, second: bytes) -> int:
    """The number of tokens with which both begin."""
    shortest = min(len(first), len(second)) // TOKEN_BYTES
    if not (difference := int.from_bytes(first, "little") ^ int.from_bytes(second, "little")):
        return shortest
    return min(((difference & -difference).bit_length() - 1) // (8 * TOKEN_BYTES), shortest)
