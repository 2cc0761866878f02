"""Builds and measures the default model. docs/model-card.md has the commands."""
