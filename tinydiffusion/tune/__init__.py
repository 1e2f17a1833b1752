"""The search for the fastest settings, and its trials."""
