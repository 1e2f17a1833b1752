"""One page of tables, plots and images."""
