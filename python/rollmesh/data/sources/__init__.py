"""Finds data files and reads their rows. The module `reader` is the way in."""
