"""Defines pipelines of Python stages, and runs one stage on a worker."""
