"""Checks of the built binaries against other software. They share no code with the product."""
