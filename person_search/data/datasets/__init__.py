"""Annotation readers and the dataset registry."""
