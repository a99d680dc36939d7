"""Imports the user's functions, and runs them in processes of their own or in the calling one."""
