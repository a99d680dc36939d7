"""Wraps the operating system for all other packages: files, the terminal and this process."""
