"""Triton's kernels on a CPU, in Triton's own interpreter."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


@cache
def interpret_kernels() -> None:
    """All of them, also those that are already defined. This process can compile none afterwards."""
    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.run = lambda self, *args, **options: interpreted(self.fn).run(*args, **options)
    JITFunction.__call__ = lambda self, *args, **options: interpreted(self.fn)(*args, **options)
    # It would patch Triton's language for each call, and undo that after it.
    interpreter._patch_lang = cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda self: None
    # Outside Triton's debug mode, the outcome of these checks is ignored.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
