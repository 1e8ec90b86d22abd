"""Changing a network, its followers and its optimizer together, or not at all."""
