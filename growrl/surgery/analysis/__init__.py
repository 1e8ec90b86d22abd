"""Reading a network without changing it: its layers, couplings, sizes and activations."""
