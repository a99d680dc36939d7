"""Serves a language model or a pipeline of stages over HTTP."""
