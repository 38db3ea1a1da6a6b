"""Pretrained models: a quantized, frozen base with adapters. Devices need no transformers."""
