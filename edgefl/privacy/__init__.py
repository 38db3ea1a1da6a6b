"""Secure aggregation, and the accounting of differential privacy."""
