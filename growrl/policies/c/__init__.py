"""A policy as one C header.

`translation` turns the graph into the few kinds of `steps`. `events` gathers those that only the
set cells of a boolean observation affect, `fusion` merges loops, `memory` shares out the stack,
and `kernels` writes the C, which `header` wraps.
"""
