"""What turns a backbone into a task's model: its outputs, its loss and its graphs."""
