"""The neutral ONNX export, and tools to rewrite it."""
