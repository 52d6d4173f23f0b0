"""Everything that users call, timed beside Diffusers. `__main__` runs each side in a process."""
