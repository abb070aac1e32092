"""Each op as the primitive knows it: its reference, its gradients and its plan."""
