"""What both programs use to keep a folder that survives power cuts."""
