"""Layers that the networks are built from, and their fast CPU kernels."""
