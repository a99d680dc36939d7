"""Starts a run's workers, and is the program that they run."""
