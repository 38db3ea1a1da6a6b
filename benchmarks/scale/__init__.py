"""A thousand devices on one gateway, regions under a root, and a cluster that loses a node."""
