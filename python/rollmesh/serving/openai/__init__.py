"""Implements OpenAI's completions and chat completions API."""
