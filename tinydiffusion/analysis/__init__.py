"""Turns results into tables."""
