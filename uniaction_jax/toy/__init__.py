"""A rendered world that the same DiT, trainer and sampler learn on a CPU, and studies of it."""
