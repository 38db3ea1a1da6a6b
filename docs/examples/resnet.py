"""ResNet-18 (He et al., 2016) for small pictures: model.name = "resnet.py:build"."""

from torch import Tensor, nn


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.stem = nn.Sequential(
            convolution(channels, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))

    def forward(self, pictures: Tensor) -> Tensor:
        """batch x height x width x channels -> batch x features."""
        return self.blocks(self.stem(pictures.permute(0, 3, 1, 2))).mean((2, 3))


def build(sizes) -> nn.Module:
    """The published network has a model.width of 64."""
    return ResNet(sizes.shape[-1], sizes.width)
