"""The commands that belong to neither program, and what all commands share."""
