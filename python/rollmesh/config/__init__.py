"""Declares the typed settings, and reads them from a recipe file and its overrides."""
