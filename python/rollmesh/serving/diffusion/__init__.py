"""diffusers' pipelines, as an encoder, a denoiser and a decoder."""
