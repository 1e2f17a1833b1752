"""The command line. Like `sweep` and `analysis`, it never imports torch."""
