"""The rules of a round. They take events and the time, return actions, and do no I/O."""
