"""Many-for-many speculative decoding for SGLang.

The public interface is the flags, request fields and routes in the docs. These modules are internal.
"""
