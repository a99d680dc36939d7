"""Computes a model with its class in transformers, for `model_impl: transformers`."""
