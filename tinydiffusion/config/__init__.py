"""Overrides and files to the whole grid of cells."""
