"""Everything that knows asv. `suite`, `shadowing` and `*_points` run in the worker, the rest in asv's process."""
