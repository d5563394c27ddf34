"""A large arena is registered with CUDA in parts, and no copy spans two."""

import contextlib
import mmap
import os
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from sglang_nebula.kv import arena as arena_module
from sglang_nebula.kv.arena import HostArena, create_arena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.records import PoolRecords, Records, rows_of

PAGES, TOKEN_BYTES, PART_BYTES = 1000, 96, 5 * mmap.PAGESIZE


@pytest.fixture
def registered(monkeypatch):
    """The sizes of the ranges that CUDA has, by address."""
    ranges = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: ranges.update({address: size}), cudaHostUnregister=ranges.pop
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda result: None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(arena_module, "PART_BYTES", PART_BYTES)
    return ranges


@pytest.fixture
def arena(registered):
    descriptor = create_arena("test", PAGES, TOKEN_BYTES)
    yield HostArena(descriptor, PAGES, TOKEN_BYTES, torch.device("cuda"))
    os.close(descriptor)


def test_the_parts_cover_it_and_share_no_page_of_memory(arena, registered):
    starts = [*registered, arena.pages.data_ptr() + arena.pages.nbytes]
    assert [end - start for start, end in pairwise(starts)] == list(registered.values())
    assert (starts[0], {each % mmap.PAGESIZE for each in registered}) == (arena.pages.data_ptr(), {0})
    assert max(registered.values()) <= PART_BYTES
    arena.close()
    assert not registered


def test_a_run_of_pages_is_copied_a_part_at_a_time(arena, registered):
    dma = DmaWorker(PoolRecords(Records(rows_of([torch.zeros(8, TOKEN_BYTES // 4)]))), arena, direct_run_bytes=0)
    runs = [host for _, host in dma._direct_runs(range(1, PAGES + 1))]
    assert (sum(map(len, runs)), len(runs)) == (PAGES, len(registered))
    for run, (start, size) in zip(runs, registered.items(), strict=True):
        assert start <= run.data_ptr() <= start + size - run.nbytes
