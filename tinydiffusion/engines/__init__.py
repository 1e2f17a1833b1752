"""From stages to callables, one module an engine. Nothing here names a model."""
