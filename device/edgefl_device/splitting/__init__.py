"""A device's side of a split model."""
