"""Wraps SGLang's functions and methods with our hooks.

SGLang's own registry only logs a failure. It also searches all modules again for each hook, which takes seconds in all
and makes a forked process copy most of its memory.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any

from sglang_nebula.errors import LaunchError

Hook = Callable[..., Any]

_installed: set[str] = set()


def install_hooks(hooks: Mapping[str, Hook]) -> None:
    """Wrap each target, a dotted path under `sglang.srt`, once. A hook gets the original, then its arguments."""
    functions: dict[int, Any] = {}  # the wrappers, by the id of their originals
    for target, hook in hooks.items():
        if target in _installed:
            continue
        path, _, name = f"sglang.srt.{target}".rpartition(".")
        try:
            owner = pkgutil.resolve_name(path)
            original = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        except Exception as error:
            raise LaunchError(
                f"the hook on sglang.srt.{target} did not apply ({error!r}); reinstall the pinned SGLang"
            ) from error
        setattr(owner, name, wrapper := _wrap(original, hook))
        if isinstance(owner, ModuleType):
            functions[id(original)] = wrapper
        _installed.add(target)
    if functions:
        _replace_imports(functions)


def _wrap(original: Any, hook: Hook) -> Any:
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_wrap(original.__func__, hook))

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wrapper


def _replace_imports(functions: Mapping[int, Any]) -> None:
    """`from module import function` has left references to the originals."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("sglang", "__main__")) and isinstance(module, ModuleType):
            names = vars(module)
            names.update({key: functions[id(value)] for key, value in list(names.items()) if id(value) in functions})
