import pytest

from sglang_nebula.cluster.budget import GIB, BudgetError, Footprint, Placement, split_memory
from sglang_nebula.protocol.stage import Stage

DRAFT, TARGET = Stage.DRAFT, Stage.TARGET
MIB = 1 << 20


def split(draft_gpus, target_gpus, *, gpu_gib=20, host_gib=512, target_tokens=None, arena_tokens=None):
    placements = [Placement(DRAFT, gpu) for gpu in draft_gpus] + [Placement(TARGET, gpu) for gpu in target_gpus]
    return split_memory(
        placements,
        {DRAFT: Footprint(2 * GIB, MIB), TARGET: Footprint(12 * GIB, MIB, target_tokens)},
        host_bytes=host_gib * GIB,
        gpu_bytes={each.gpu: gpu_gib * GIB for each in placements if each.gpu is not None},
        arena_tokens=arena_tokens,
        cpu_pool_tokens=1000,
    )


def test_a_worker_alone_on_a_gpu_gets_what_its_weights_leave():
    budget = split([0], [1, 2])
    assert budget.pool_tokens == {DRAFT: 18 * 1024, TARGET: 8 * 1024}
    assert split([0], [1, 2], gpu_gib=15).arena_tokens == 2 * 2 * 3 * 1024


def test_workers_on_one_gpu_split_it_around_any_stated_size():
    assert split([0], [0]).pool_tokens == {DRAFT: 1792, TARGET: 1792}
    assert split([0], [0], target_tokens=3000).pool_tokens == {DRAFT: 584, TARGET: 3000}


def test_a_drafter_inside_a_target_takes_no_memory_for_a_process():
    def arena_tokens(has_process):
        placements = [Placement(TARGET, None), Placement(DRAFT, None, has_process)]
        sizes = {"host_bytes": 8 * GIB, "gpu_bytes": {}, "arena_tokens": None, "cpu_pool_tokens": 1 << 20}
        return split_memory(placements, dict.fromkeys(Stage, Footprint(0, MIB)), **sizes).arena_tokens

    assert (arena_tokens(True), arena_tokens(False)) == (1792 // 4, 3072 // 4)


def test_the_arena_takes_at_most_half_of_the_host_unless_it_is_sized():
    assert split([0], [1], host_gib=16).arena_tokens * 2 * MIB < 8 * GIB
    assert split([0], [1], host_gib=16, arena_tokens=4500).arena_tokens == 4500


def test_cpu_workers_and_the_arena_share_the_host():
    assert split([None], [None]).pool_tokens == {DRAFT: 1000, TARGET: 1000}
    tight = split([None], [None], host_gib=22)
    assert (sum(tight.pool_tokens.values()) + 2 * tight.arena_tokens) * MIB <= (22 - 14 - 5 * 1.25) * GIB


@pytest.mark.parametrize(
    ("options", "where"),
    [({"gpu_gib": 11}, "GPU 1"), ({"target_tokens": 9000}, "GPU 1"), ({"arena_tokens": 10**6}, "the host")],
)
def test_what_does_not_fit_is_refused_with_the_need(options, where):
    with pytest.raises(BudgetError, match=rf"too little memory on {where}: weights need .* GiB"):
        split([0], [1], **options)


def test_the_default_arena_of_a_large_machine_is_capped_and_a_stated_one_is_not():
    sizes = {"gpu_gib": 80, "host_gib": 2048}
    assert split([0], range(1, 8), **sizes).arena_tokens * 2 * MIB == 32 * GIB
    assert split([0], range(1, 8), **sizes, arena_tokens=300_000).arena_tokens == 300_000
