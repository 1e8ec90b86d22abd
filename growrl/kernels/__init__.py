"""Compiled code: arrays in, arrays out.

Three things make the kernels fast on MinAtar. A batch has thousands of 3x3 patches but only
hundreds of distinct ones, and each is computed once. Zero activations are skipped, forward and
back. And a row of weights is updated while its gradient is in the cache. So the more varied a
game's frames, the slower it learns. A layer with at most a fifth of its weights left stores and
steps only those.
"""
