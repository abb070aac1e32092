"""The training state, its step, and the loop around that."""
