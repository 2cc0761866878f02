"""Identity losses."""
