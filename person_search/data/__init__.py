"""Dataset readers, splits, and training samples."""
