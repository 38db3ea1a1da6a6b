"""A small convolutional model for windows of sensor readings.

In a job:  model.name = "convolution.py:build"
"""

from torch import Tensor, nn


class Convolution(nn.Module):
    def __init__(self, columns: int, width: int) -> None:
        super().__init__()
        self.filters = nn.Sequential(
            nn.Conv1d(columns, width, kernel_size=5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv1d(width, width, kernel_size=5, stride=2, padding=2),
            nn.GELU(),
        )
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1), nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        features = self.filters(values.transpose(1, 2))  # (batch, width, window / 4)
        return self.mix(features.mean(2))  # (batch, width)


def build(sizes) -> nn.Module:
    return Convolution(sizes.columns, sizes.width)
