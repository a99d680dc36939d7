"""Reads and writes Hugging Face models and PEFT adapters, in folders and on the hub."""
