"""Makes a kit's ONNX graphs, which hold no weights."""
