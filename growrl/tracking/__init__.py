"""When to restructure (the phase machine, without torch) and doing it (the tracker)."""
