"""Agents and their parts: loops, learners, replay, networks, environments and evaluation."""
