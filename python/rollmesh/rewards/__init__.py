"""Scores completions with reward functions and reward models, and combines the scores.

The rewards that a recipe can name without a file are in `rollmesh.user_code.builtin_rewards`.
"""
