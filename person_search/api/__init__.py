"""The public API. Every command is a thin call into this package."""
