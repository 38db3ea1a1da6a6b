"""Pretrained encoders of pictures and sound: ViT, DINOv2 and Whisper."""
