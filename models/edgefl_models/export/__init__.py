"""Makes a package's ONNX graphs, which hold no weights."""
