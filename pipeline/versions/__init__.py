"""Which version of each model and table is served, and how it is swapped."""
