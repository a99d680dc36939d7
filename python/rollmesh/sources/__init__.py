"""Finds data files and reads their rows. `rollmesh.data_files` is the way in."""
