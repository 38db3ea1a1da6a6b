"""Moves packets through an MQTT broker."""
