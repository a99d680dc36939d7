"""Launches a job's worker processes, and is the program that they run."""
