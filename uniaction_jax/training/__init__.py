"""The loss, the step and the loop. Each can be used without the next."""
