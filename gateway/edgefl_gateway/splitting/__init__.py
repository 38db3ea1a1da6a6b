"""The gateway's side of a split model."""
