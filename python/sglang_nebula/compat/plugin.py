"""The entry point that SGLang calls in each of its processes.

It adds the flags, and what a plain `--pp-size` lacks. The other hooks wait until `--spec-mode` has been given.
"""

import sys

from sglang.srt import platforms
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_nebula.compat import algorithm, shards
from sglang_nebula.compat.cpu import families, ranks
from sglang_nebula.compat.cpu.platform import CpuPlatform, register_attention
from sglang_nebula.compat.flags import NebulaServerArgs


def register() -> None:
    algorithm.register_algorithm()
    HookRegistry.register("sglang.srt.server_args.ServerArgs", NebulaServerArgs, HookType.REPLACE)
    # The registry rebinds module globals, but not this class attribute.
    if engine := sys.modules.get("sglang.srt.entrypoints.engine"):
        engine.Engine.server_args_class = NebulaServerArgs
    hooks = {shards.INITIALIZE_MODEL: shards.tie_last_head} | algorithm.HOOKS
    if isinstance(platforms.current_platform, CpuPlatform):
        register_attention()
        families.make_cpu_the_default()
        hooks |= ranks.HOOKS | families.HOOKS
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
