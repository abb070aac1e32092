"""Layers as pytrees, and their forward passes."""
