"""The web page and HTTP API for browsing and searching an index."""
