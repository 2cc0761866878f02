"""Detection extraction, tracking, top-k search and the persistent index."""
