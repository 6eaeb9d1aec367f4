"""Use phasetrace with other trainers: a callback that measures their model, and its tasks for TRL and verl."""
