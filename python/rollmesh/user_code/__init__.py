"""Imports the user's functions, and runs them in processes that can be killed at a deadline."""
