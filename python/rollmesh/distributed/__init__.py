"""Launches a job's worker processes, and holds the program that each of them runs."""
