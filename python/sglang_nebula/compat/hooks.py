"""Installs hooks so that a failure stops the server. SGLang's own loader only logs one."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from sglang_nebula.errors import LaunchError

_SOURCE = HookSource("nebula", "sglang-nebula")
_installed: set[str] = set()


def install_hooks(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap each target, a dotted path under `sglang.srt`, once. A hook gets the original, then its arguments."""
    # The registry would log a line for each.
    logging.getLogger(HookRegistry.__module__).setLevel(logging.WARNING)
    for target, hook in hooks.items():
        if target in _installed:
            continue
        try:
            # `apply_hooks` would also skip a target that another plugin has already wrapped.
            HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType.AROUND, hook, _SOURCE)])
        except Exception as error:
            raise LaunchError(
                f"the hook on sglang.srt.{target} did not apply ({error!r}); reinstall the pinned SGLang"
            ) from error
        _installed.add(target)
