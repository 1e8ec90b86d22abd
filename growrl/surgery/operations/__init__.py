"""The ways to grow and cut a network, and the criteria by which pruning ranks units."""
