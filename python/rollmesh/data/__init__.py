"""Turns data files into token sequences, through the chat template and the tokenizer."""
