"""Publishes results to MLflow."""
