"""The trainer, the training loop and the run directory."""
