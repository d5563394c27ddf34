"""The CPU's kernels, in float32. Every tensor is contiguous, with a row for each token.

A token's result depends neither on the other tokens of its pass nor on the number of threads.
"""

import math
from collections.abc import Callable
from operator import add
from typing import NamedTuple

from sglang_nebula.compat.cpu.llvm import FLOAT, INDEX, Code, Pointer, Value

LANES = 8  # of every kernel but the product, so widths are multiples of this
TILE_QUERIES = 16  # the most that read a request's KV together
_LINE_BYTES = 64
_PREFETCH_BYTES = 4096  # the hardware's own prefetcher stays too close to hide the latency of memory
_TILE_ROWS = 6  # their sums, a row of a panel and one input fill the vector registers
_BLOCK_ROWS = 96  # these stay in the cache while the weights go by
_UNDERFLOW = -80.0  # exp is taken as 0 below this, well before subnormal numbers, which are slow


class Panel(NamedTuple):
    """How many of a matrix's outputs are computed together."""

    lanes: int
    vectors: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def product(code: Code, panel: Panel, element: str, unroll: int) -> None:
    """out = x @ weights * scale + bias. Each thread reads its panels from memory once, in one stream."""
    x, inputs = code.pointer("x"), code.integer("inputs")  # [tokens, inputs], a multiple of `unroll`
    weights = code.pointer("weights", element, panel.lanes)  # [panels, inputs, panel.width]
    bias, has_bias = code.pointer("bias", lanes=panel.lanes), code.integer("has_bias")  # [panels * panel.width]
    out, panels = code.pointer("out", lanes=panel.lanes), code.integer("panels")  # [tokens, panels * panel.width]
    scale, columns = code.real("scale"), range(0, panel.width, panel.lanes)
    size, zero = 2 if element == "half" else 4, code.constant(0).spread(panel.lanes)

    def tile(first_row: Value, rows: int, number: Value, ahead: Value, pace: Value) -> None:
        sums = [[code.variable(zero) for _ in columns] for _ in range(rows)]
        own_rows = [x + (first_row + row) * inputs for row in range(rows)]
        own_panel = weights + number * inputs * panel.width
        for k in code.range(0, inputs, unroll):
            here = own_panel + k * panel.width
            for offset in range(0, unroll * panel.width, _LINE_BYTES // size):
                (own_panel + ahead + k * pace + offset).prefetch()
            for step in range(unroll):
                vectors = [here[step * panel.width + column] for column in columns]
                for own_row, own_sums in zip(own_rows, sums, strict=True):
                    factor = (own_row + k)[step].spread(panel.lanes)
                    for total, vector in zip(own_sums, vectors, strict=True):
                        total[0] += factor * vector
        for row, own_sums in enumerate(sums):
            for column, total in zip(columns, own_sums, strict=True):
                out[((first_row + row) * panels + number) * panel.width + column] = total[0] * scale

    for start in code.range(0, code.tokens, _BLOCK_ROWS):
        count = (code.tokens - start).at_most(_BLOCK_ROWS)
        tiles = (count + (_TILE_ROWS - 1)) / _TILE_ROWS
        pace = (tiles + (panel.width - 1)) / tiles
        for number in code.share(panels):
            for index in code.range(0, tiles):
                first, stop = count * index / tiles, count * (index + 1) / tiles
                # Several tiles each fetch their part of the next panel, so that memory is busy while any computes.
                ahead = (inputs * (pace * index + panel.width)).where(code.index(1) < tiles, _PREFETCH_BYTES // size)
                for rows in range(1, _TILE_ROWS + 1):
                    with code.when((stop - first).equals(rows)):
                        tile(start + first, rows, number, ahead, pace)
            with code.when(has_bias.equals(1)):
                for row in code.range(start, start + count):
                    for column in columns:
                        out[(row * panels + number) * panel.width + column] += bias[number * panel.width + column]


def add_and_normalize(code: Code) -> None:
    """residual += update, and out = its RMS norm."""
    residual, update, out = (code.pointer(name, lanes=LANES) for name in ("residual", "update", "out"))
    weight, width, epsilon = code.pointer("weight", lanes=LANES), code.integer("width"), code.real("epsilon")
    for token in code.share(code.tokens):
        row = token * width
        for column in code.range(row, row + width, LANES):
            residual[column] += update[column]
        _normalize(code, residual + row, out + row, weight, width, epsilon)


def normalize_heads(code: Code) -> None:
    """An RMS norm in place, for each of `heads` that start `offset` into a row."""
    x, weight = code.pointer("x", lanes=LANES), code.pointer("weight", lanes=LANES)
    stride, offset, heads, width = map(code.integer, ("stride", "offset", "heads", "width"))
    epsilon = code.real("epsilon")
    for token in code.share(code.tokens):
        for head in code.range(0, heads):
            own = x + (token * stride + offset + head * width)
            _normalize(code, own, own, weight, width, epsilon)


def rotate_and_store(code: Code, head_size: int) -> None:
    """Rotates the queries and keys in place, and writes the keys and values into their slots."""
    qkv = code.pointer("qkv", lanes=LANES)  # [tokens, heads + 2 * kv_heads, head_size]
    angles = code.pointer("angles", lanes=LANES)  # [tokens, head_size]: cosines, then sines
    keys, values = code.pointer("keys", lanes=LANES), code.pointer("values", lanes=LANES)  # [slots, kv_heads, ...]
    slots, heads, kv_heads = code.pointer("slots", INDEX), code.integer("heads"), code.integer("kv_heads")
    half, kv_width = head_size // 2, kv_heads * head_size
    for token in code.share(code.tokens):
        row, own_angles = qkv + token * (heads + kv_heads * 2) * head_size, angles + token * head_size
        for head in code.range(0, heads + kv_heads):
            own = row + head * head_size
            for low in code.range(0, half, LANES):
                cos, sin, first, second = own_angles[low], own_angles[low + half], own[low], own[low + half]
                own[low], own[low + half] = first * cos - second * sin, second * cos + first * sin
        new, place = row + heads * head_size, slots[token] * kv_width
        for column in code.range(0, kv_width, LANES):
            keys[place + column], values[place + column] = new[column], new[kv_width + column]


def attend(code: Code, heads: int, kv_heads: int, head_size: int) -> None:
    """Causal attention that reads KV where it lies, a block of `LANES` slots at a time, with a running softmax.

    A thread takes a stretch of the heads, so that it reads a stretch of each slot.
    """
    qkv, out = code.pointer("qkv", lanes=LANES), code.pointer("out", lanes=LANES)  # out: [tokens, heads, head_size]
    keys, values = code.pointer("keys", lanes=LANES), code.pointer("values", lanes=LANES)
    table, table_width = code.pointer("table", "i32"), code.integer("table_width")  # the slot of each position
    # Their count, and for each: its row of the table, its first token, its tokens, and the context of the last.
    tiles, scale = code.pointer("tiles", INDEX), code.real("scale")
    zero, columns, group = code.constant(0).spread(LANES), range(0, head_size, LANES), heads // kv_heads
    # For each query of each head. `weights` are those of the block, and `decays` scale what came before it.
    peaks, totals, weights, decays = (code.scratch(heads * TILE_QUERIES, lanes=LANES) for _ in range(4))
    lane_numbers = Value(code, f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>", "i32", LANES)
    parts = code.threads.at_most(heads)

    for task in code.range(code.thread, tiles[0] * parts, code.threads):
        tile = task / parts
        part = task - tile * parts
        first_head, stop_head = part * heads / parts, (part + 1) * heads / parts
        row, first, count, end = ((tiles + tile * 4)[field] for field in range(1, 5))
        for head in code.range(first_head, stop_head):
            for query in code.range(0, count):
                state = (head * TILE_QUERIES + query) * LANES
                peaks[state], totals[state] = code.constant(-math.inf), zero
                for column in code.range(0, head_size, LANES):
                    out[((first + query) * heads + head) * head_size + column] = zero

        for start in code.range(0, end, LANES):
            # This block's and the next's. The table is stale past the end, and a masked NaN would still spread.
            slots = [table[row * table_width + (start + lane).at_most(end - 1)] for lane in range(2 * LANES)]
            places = [slot * (kv_heads * head_size) for slot in slots]
            first_query = (start + count - end).at_least(0)
            # Three short loops, because the CPU cannot overlap the iterations of one long one.
            for head in code.range(first_head, stop_head):
                block = _block(keys + head / group * head_size, places, head_size)
                for query in code.range(first_query, count):
                    own = qkv + ((first + query) * (heads + 2 * kv_heads) + head) * head_size
                    dots = [own[0] * key[0] for key in block]
                    for at in columns[1:]:
                        dots = [dot + own[at] * key[at] for dot, key in zip(dots, block, strict=True)]
                    weights[(head * TILE_QUERIES + query) * LANES] = _sum_each(dots)
            for query in code.range(first_query, count):
                is_seen = lane_numbers < (end - count + query + 1 - start).cast("trunc", "i32")
                for head in code.range(first_head, stop_head):
                    state = (head * TILE_QUERIES + query) * LANES
                    scores, before = (weights[state] * scale).where(is_seen, -math.inf), peaks[state]
                    peak = _across_lanes(scores, Value.at_least).at_least(before)
                    weight, decay = _exp(scores - peak), _exp(before - peak)
                    peaks[state], weights[state], decays[state] = peak, weight, decay
                    totals[state] = totals[state] * decay + weight
            for head in code.range(first_head, stop_head):
                block = _block(values + head / group * head_size, places, head_size)
                for query in code.range(first_query, count):
                    state = (head * TILE_QUERIES + query) * LANES
                    own = out + ((first + query) * heads + head) * head_size
                    for some in (columns[index : index + 8] for index in range(0, len(columns), 8)):
                        sums = [own[column] * decays[state] for column in some]
                        for lane, value in enumerate(block):
                            factor = (weights + state).vectors(1)[lane].spread(LANES)
                            sums = [total + factor * value[column] for total, column in zip(sums, some, strict=True)]
                        for total, at in zip(sums, some, strict=True):
                            own[at] = total

        for head in code.range(first_head, stop_head):
            for query in code.range(0, count):
                total = _across_lanes(totals[(head * TILE_QUERIES + query) * LANES], add)
                for column in code.range(0, head_size, LANES):
                    out[((first + query) * heads + head) * head_size + column] /= total


def _block(head: Pointer, places: list[Value], head_size: int) -> list[Pointer]:
    """One head's keys or values in the block's slots. Those of the next block are fetched meanwhile."""
    for place in places[LANES:]:
        for column in range(0, head_size, _LINE_BYTES // 4):
            (head + place + column).prefetch()
    return [head + place for place in places[:LANES]]


def silu_and_multiply(code: Code) -> None:
    x, out = code.pointer("x", lanes=LANES), code.pointer("out", lanes=LANES)  # [tokens, 2 * width], [tokens, width]
    width = code.integer("width")
    for token in code.range(0, code.tokens):
        row = x + token * width * 2
        for vector in code.share(width / LANES):
            gate, up = row[vector * LANES], row[width + vector * LANES]
            small = _exp(gate.at_most(gate * -1))
            out[token * width + vector * LANES] = gate * small.where(gate < 0, 1) / (small + 1) * up


def _normalize(code: Code, x: Pointer, out: Pointer, weight: Pointer, width: Value, epsilon: Value) -> None:
    squares = code.variable(code.constant(0).spread(LANES))
    for column in code.range(0, width, LANES):
        squares[0] += x[column] * x[column]
    mean = _across_lanes(squares[0], add).lane(0) / width.cast("sitofp", FLOAT)
    factor = code.constant(1) / (mean + epsilon).sqrt()
    for column in code.range(0, width, LANES):
        out[column] = x[column] * factor * weight[column]


def _across_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Every lane gets the result."""
    for bit in (4, 2, 1):
        x = combine(x, x.shuffle(x, [lane ^ bit for lane in range(LANES)]))
    return x


def _sum_each(vectors: list[Value]) -> Value:
    """Lane i gets the sum of vector i. The first two rounds stay within 128 bits, where shuffles are cheap."""
    within_halves = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    for left, right in (within_halves, within_halves, ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])):
        vectors = [a.shuffle(b, left) + a.shuffle(b, right) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _exp(x: Value) -> Value:
    """For x <= 0, as 2**n * exp(rest), with Taylor's series for a rest of at most ln(2) / 2."""
    shift = 1.5 * 2**23 + 127  # adding it rounds to a whole number, whose low bits are the biased exponent of 2**n
    shifted = x * math.log2(math.e) + shift
    n, coarse = shifted - shift, 355 / 512  # ln(2) in two parts, the first of which multiplies exactly
    rest = x - n * coarse - n * (math.log(2) - coarse)
    series = x.code.constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = series * rest + 1 / math.factorial(power)
    result = series * (shifted.cast("bitcast", "i32") << 23).cast("bitcast", FLOAT)
    return x.code.constant(0).spread(x.lanes).where(x < _UNDERFLOW, result)
