"""Runs planned cells, one process each, and publishes their results."""
