"""Runs multi-turn rollouts, in which the user's tools or environment answer the model."""
