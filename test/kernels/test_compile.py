"""The kernels compile for real GPUs. Triton cannot compile where it interprets, so this file also runs as a script."""

import json
import os
import re
import subprocess
import sys

import pytest

ARCHITECTURES = [80, 89, 90, 100]
# One KV head of 64 in fp8; SmolLM2-135M in 16 bits; Qwen3-8B in 16 bits; 32 heads of 128 in float32.
ROW_BYTES = [64, 384, 2048, 16384]


def global_accesses(kernel, types, constants, architecture, warps):
    """The PTX's kinds of load and store. Pointers are aligned as torch's allocations are."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": warps})
    assert compiled.asm["cubin"]
    return sorted(set(re.findall(r"\b(?:ld|st|atom)\.global[.\w]*", compiled.asm["ptx"])))


def compile_all(architecture):
    from sgl_kernel_nebula import floors, kv_copy, masks, penalties, sampling, shared_attention

    copies = []
    for row_bytes in ROW_BYTES:
        block, warps = kv_copy.launch_shape(row_bytes)
        for gather in (True, False):
            constants = {"ROW_BYTES": row_bytes, "BLOCK": block, "ALIGNMENT": 16, "GATHER": gather, "GAP": 256 * gather}
            copies.append(
                global_accesses(kv_copy.copy_kv_kernel, ["*i64", "*i64", "*u8"], constants, architecture, warps)
            )
    types = ["*fp32", "*fp32", "*i64", "*fp32", "*i64", "*i64", "*i64", "i32", "i32", "i32"]
    samplers = [
        global_accesses(
            sampling.sample_kernel, types, {"WIDTH": width, "BLOCK": sampling.BLOCK, "NOISY": noisy}, architecture, 4
        )
        for width, noisy in [(1, False), (5, True)]
    ]
    types = ["*fp32", "*i64", "*i64", "*fp32", "*fp32", "*i64", *["i32"] * 5]
    for width in (1, 5):
        global_accesses(penalties.penalize_kernel, types, {"WIDTH": width, "BLOCK": penalties.BLOCK}, architecture, 4)
    types = ["*fp32", "*i64", "*u8", *["i32"] * 5]
    global_accesses(masks.mask_kernel, types, {"BLOCK": masks.BLOCK}, architecture, 4)
    types = ["*fp32", "*i64", "*fp32", "*fp32", *["i32"] * 3]
    search = global_accesses(floors.floors_kernel, types, {"BLOCK": floors.BLOCK}, architecture, floors.NUM_WARPS)
    shape, inputs = {"DIM": 128, "BLOCK_DIM": 128, "HEADS_PER_KV": 2}, ["*bf16"] * 3 + ["*i32"] + ["*i64"] * 3
    blocks = {"BLOCK_QUERIES": shared_attention.BLOCK_QUERIES, "BLOCK_KEYS": shared_attention.BLOCK_KEYS}
    global_accesses(
        shared_attention.shared_kernel, [*inputs, "*i64", "*fp32", "i32", "fp32"], shape | blocks, architecture, 4
    )
    blocks = {"SPLITS": shared_attention.SPLITS, "BLOCK_OWN": shared_attention.BLOCK_OWN}
    global_accesses(
        shared_attention.own_kernel, [*inputs, "*fp32", "*bf16", "i32", "fp32"], shape | blocks, architecture, 4
    )
    return {"copies": copies, "samplers": samplers, "search": search}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile_and_kv_moves_sixteen_bytes_at_a_time(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, __file__, str(architecture)], env=environment)
    compiled = json.loads(output)
    for accesses in compiled["copies"]:
        # The 8-byte loads are the plane's address and the slot.
        assert accesses == ["ld.global.b64", "ld.global.v4.b32", "st.global.v4.b32"]
    for accesses in compiled["samplers"]:
        assert any("acq_rel.max" in access for access in accesses)
    # Atomic sums would round differently from run to run, and so would the floor.
    assert not any(access.startswith("atom") for access in compiled["search"])


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
