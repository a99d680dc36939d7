"""Finds data files and reads their rows. The entry points are in `reader`."""
