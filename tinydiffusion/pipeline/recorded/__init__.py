"""Any diffusers pipeline: its networks' calls become stages, and it keeps its own loop."""
