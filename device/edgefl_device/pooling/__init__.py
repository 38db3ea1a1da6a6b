"""A device in a job of pooled experts."""
