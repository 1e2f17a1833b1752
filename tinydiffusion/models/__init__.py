"""From weights to stages, and the loop that joins them. Nothing here names an engine."""
