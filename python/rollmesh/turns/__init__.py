"""Samples of several turns: tools, environments, and the replies that they give."""
