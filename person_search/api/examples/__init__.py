"""Programs that `export` copies for users to read and run."""
