"""Pages that say what to run: `page.py` for any sweeps, and `changes.py` for two."""
