"""Runs multi-turn rollouts: tools or an environment answer the model, or an agent calls it."""
