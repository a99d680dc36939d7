"""OpenAI's routes for text."""
