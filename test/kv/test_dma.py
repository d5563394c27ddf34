import os
import pickle
import random
import subprocess
import sys
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.cluster.network import ucx_settings
from sglang_nebula.cluster.processes import spawn, stop
from sglang_nebula.kv import dma as dma_module
from sglang_nebula.kv import records
from sglang_nebula.kv.arena import HostArena, create_arena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.records import PoolRecords, Records, Rows
from sglang_nebula.kv.remote import RemoteArena
from support.streams import DeafStream, HastyStream, LateStream

CPU = torch.device("cpu")
PAGES, TOKEN_BYTES, CHUNK_TOKENS = 200, 4 * 32, 16
GPU_CHECK = Path(__file__).parents[2] / "benchmark" / "gpu_check.py"


@pytest.fixture
def arena():
    descriptor = create_arena("test", PAGES, TOKEN_BYTES)
    yield descriptor
    os.close(descriptor)


@pytest.fixture
def proxy(arena, monkeypatch):
    for name, value in ucx_settings("127.0.0.1").items():
        monkeypatch.setenv(name, value)
    reader, writer = os.pipe()
    process = spawn("sglang_nebula.kv.proxy:run_proxy", "test", os.environ, [writer, arena])
    os.close(writer)
    with open(reader, "rb") as reply:
        yield process, pickle.load(reply)[0]
    stop(process)


def device_with_dma(arena, make_stream):
    """`arena` is a descriptor to map, or a proxy's permit."""
    planes = KVPlanes([torch.zeros(PAGES, 8) for _ in range(4)])
    size = PAGES, TOKEN_BYTES
    mapping = HostArena(arena, *size, CPU) if isinstance(arena, int) else RemoteArena(arena, *size)
    chunk_bytes = CHUNK_TOKENS * TOKEN_BYTES
    return planes, DmaWorker(
        PoolRecords(Records([Rows(planes)])),
        mapping,
        chunk_bytes=chunk_bytes,
        direct_run_bytes=4 * TOKEN_BYTES,
        make_stream=make_stream,
    )


def migrates_intact(arena, pages, writer_stream=LateStream, reader_stream=LateStream, read_from=None):
    """Compute KV late on one device, write it back, and restore it into other slots of another."""
    source, writer = device_with_dma(arena, writer_stream)
    destination, reader = device_with_dma(read_from or arena, reader_stream)
    old_slots, new_slots = (torch.randperm(PAGES)[: len(pages)] for _ in range(2))
    kv = torch.randint(1, 256, (4, len(pages), 32), dtype=torch.uint8)

    def forward():
        for rows, values in zip(source.rows, kv, strict=True):
            rows[old_slots] = values

    compute = LateStream(longest_s=0.2)
    compute.submit(forward)
    writing = writer.write_back(old_slots, pages, compute)
    compute.submit(lambda: [rows.zero_() for rows in source.rows])  # the slots go to another request at once
    written = writing.result()
    restored = reader.restore(pages, new_slots, LateStream()).result()
    assert written.num_bytes == restored.num_bytes == len(pages) * TOKEN_BYTES
    return torch.equal(torch.stack([rows[new_slots] for rows in destination.rows]), kv)


LAYOUTS = {
    "contiguous": list(range(50, 120)),
    "runs": [*range(150, 170), *range(5, 30), 40, *range(190, 201)],
    "scattered": random.Random(0).sample(range(1, PAGES + 1), 70),
}


@pytest.mark.parametrize("pages", [*LAYOUTS.values(), [9], []], ids=[*LAYOUTS, "one", "none"])
def test_kv_migrates_intact_on_late_streams(arena, pages):
    assert migrates_intact(arena, pages)


def test_kv_migrates_intact_between_a_mapping_and_nixl(arena, proxy):
    for pages in (*LAYOUTS.values(), [9], []):
        assert migrates_intact(proxy[1], pages, read_from=arena)
        assert migrates_intact(arena, pages, read_from=proxy[1])


def test_no_write_lands_once_the_proxy_is_dead(arena, proxy):
    (planes, dma), slots = device_with_dma(proxy[1], LateStream), torch.tensor([1])
    planes.rows[0].fill_(1)
    dma.write_back(slots, [1], LateStream()).result()
    stop(proxy[0])
    assert dma.write_back(slots, [2], LateStream()).exception()
    assert HostArena(arena, PAGES, TOKEN_BYTES, CPU).pages[1:3, 0].tolist() == [1, 0]


@pytest.mark.parametrize("layout", ["contiguous", "scattered"])
@pytest.mark.parametrize("stream", ["writer_stream", "reader_stream"])
def test_each_missing_wait_is_noticed(arena, layout, stream):
    assert not migrates_intact(arena, LAYOUTS[layout], **{stream: partial(HastyStream, longest_s=0.5)})


@pytest.mark.parametrize(("stream", "is_intact"), [(LateStream, True), (DeafStream, False)])
def test_a_restore_waits_for_a_pass_of_its_slots_last_owner(arena, stream, is_intact):
    planes, dma = device_with_dma(arena, stream)
    compute = LateStream(longest_s=1)
    compute.submit(lambda: planes.rows[0].fill_(1))
    dma.restore([1], torch.tensor([5]), compute).result()
    compute.record().synchronize()
    assert (planes.rows[0][5] == 0).all() == is_intact


def test_a_restore_reaches_the_device_while_a_pass_is_still_running(arena, monkeypatch):
    _, dma = device_with_dma(arena, LateStream)
    compute, has_ended, chunks, read = LateStream(), threading.Event(), threading.Semaphore(0), dma._read_chunk
    monkeypatch.setattr(dma, "_read_chunk", lambda *chunk: (read(*chunk), chunks.release()))
    compute.submit(has_ended.wait)
    restore = dma.restore(range(1, 41), torch.arange(40), compute)
    arrived, was_done = [chunks.acquire(timeout=10) for _ in range(3)], restore.done()
    has_ended.set()
    assert (arrived, was_done, restore.result().num_bytes) == ([True] * 3, False, 40 * dma.token_bytes)


def test_a_restore_takes_one_launch_for_each_filling_of_its_bounded_buffer(arena, monkeypatch):
    monkeypatch.setattr(dma_module, "_CHUNKS_AHEAD", 2)
    launches = defaultdict(list)
    monkeypatch.setattr(records, "scatter_kv", lambda planes, slots, _: launches[planes].append(len(slots)))
    planes, dma = device_with_dma(arena, LateStream)
    dma.restore(range(1, 41), torch.arange(40), LateStream()).result()
    assert launches[planes] == [2 * CHUNK_TOKENS, 8]


def test_a_stalled_write_back_does_not_hold_up_a_restore(arena):
    _, dma = device_with_dma(arena, LateStream)
    stall = LateStream(longest_s=4)
    stall.submit(lambda: None)
    stalled = dma.write_back(torch.tensor([1]), [1], stall)
    dma.restore([2], torch.tensor([2]), LateStream()).result()
    assert not stalled.done()


def test_pages_and_slots_must_pair_up(arena):
    _, dma = device_with_dma(arena, LateStream)
    with pytest.raises(ValueError, match="2 pages with 1 slots"):
        dma.restore([1, 2], torch.tensor([1]), LateStream())


def test_an_arena_too_small_for_the_model_is_refused(arena):
    with pytest.raises(ValueError, match="needs"):
        HostArena(arena, PAGES, 2 * TOKEN_BYTES, CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_check_passes(device):
    command = [sys.executable, GPU_CHECK, "--device", device, "--tokens", "64", "--repeats", "2"]
    assert "All checks passed" in subprocess.check_output(command, text=True)
