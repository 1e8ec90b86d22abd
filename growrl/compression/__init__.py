"""One teacher to many students: sources, budgets, shapes, search and refinement."""
