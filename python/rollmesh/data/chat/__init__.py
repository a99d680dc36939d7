"""The one path from a conversation to its text, for training, sampling, judging and serving."""
