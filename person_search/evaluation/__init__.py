"""Protocols, metrics and the results file. Only `evaluator` imports torch."""
