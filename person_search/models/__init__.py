"""The networks, their parts, and weights files."""
