"""Memory, traffic and time from shapes alone: what `plan` prints and `--mesh auto` chooses by."""
