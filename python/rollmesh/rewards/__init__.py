"""Rewards from functions, models and environments, and their sum."""
