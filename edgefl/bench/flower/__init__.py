"""edgefl and Flower side by side, on the same model, data partition and local steps."""
