"""Answers to rows as they arrive, from MQTT topics or a pipe. Nothing here does I/O but `pipe`."""
