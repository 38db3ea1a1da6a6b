"""`edgefl audit`: what a job exposes of its own data, with and without each defence."""
