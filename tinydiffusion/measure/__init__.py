"""The worker, which measures one cell. It never imports Hydra or MLflow."""
