"""Renders conversations as text, in the same way for training, sampling, rewards and serving."""
