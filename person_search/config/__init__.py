"""Recipe schema, recipe loader and runtime options."""
