"""Events, as a layer on the core: which tasks hear one, and the work that tasks start."""
