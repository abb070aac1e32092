"""Optimisers: what a state asks of one, and our own."""
