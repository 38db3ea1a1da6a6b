"""Whole models as frozen experts behind a gate, which is what a one-shot job serves."""
