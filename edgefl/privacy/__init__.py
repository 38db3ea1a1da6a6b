"""Secure sum, differential privacy, and a measure of what a job exposes."""
