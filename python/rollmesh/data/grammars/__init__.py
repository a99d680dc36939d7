"""Compiles JSON schemas, regular expressions, grammars and tools into llguidance's grammars."""
