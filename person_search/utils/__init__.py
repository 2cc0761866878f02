"""File I/O, logging, threading and distributed helpers."""
