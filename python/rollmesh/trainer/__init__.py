"""Carries out a run: the training loop, evaluation, checkpoints, logs and the report."""
