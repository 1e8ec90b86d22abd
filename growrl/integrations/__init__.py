"""Adapters that put the tracker into other libraries' training loops."""
