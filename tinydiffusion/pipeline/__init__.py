"""Stages to images: conditioning, the loop, schedulers, and the stock pipeline."""
