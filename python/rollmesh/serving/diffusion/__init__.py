"""Serves diffusers pipelines as three stages: an encoder, a denoiser and a decoder."""
