"""A mixture whose experts are held by several processes."""
