"""Whole models, each with a batch of random inputs and a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

Loss = Callable[[Tensor], Tensor]


@dataclass
class Task:
    """A module, its inputs, and the scalar that training lowers."""

    module: nn.Module
    inputs: list[Tensor]
    loss: Loss


def classification(module: nn.Module, x: Tensor, classes: int = 10) -> Task:
    def loss(logits: Tensor) -> Tensor:
        rows = logits.flatten(0, -2)
        return F.cross_entropy(rows, torch.arange(len(rows), device=rows.device) % classes)

    return Task(module, [x], loss)


def regression(module: nn.Module, *inputs: Tensor) -> Task:
    def loss(y: Tensor) -> Tensor:
        target = (torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape) / 3
        return (y - target).square().mean()

    return Task(module, list(inputs), loss)


def double_convolution(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(double_convolution(i, o) for i, o in zip([3, *widths], widths, strict=False))
        self.bottom = double_convolution(4 * width, 8 * width)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in reversed(widths))
        self.up = nn.ModuleList(double_convolution(2 * w, w) for w in reversed(widths))
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Transcriber(nn.Module):
    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, num_layers=2, bidirectional=True, dropout=0.1)
        self.head = nn.Linear(2 * hidden, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


def ctc_loss(logits: Tensor, labels_on: str = "cpu") -> Tensor:
    """PyTorch gives this to cuDNN when the labels are int32 and all inputs are of full length."""
    steps, batch, classes = logits.shape
    lengths = (torch.arange(batch) % 3 + steps // 4).int()
    labels = (torch.arange(int(lengths.sum())) * 5 // 3 % (classes - 1) + 1).int()
    frames, scores = torch.full((batch,), steps, dtype=torch.int32), logits.log_softmax(-1)
    if labels_on == "cpu":
        return F.ctc_loss(
            scores,
            labels.long().to(scores.device) if scores.dtype == torch.float64 else labels,
            frames.tolist(),
            lengths.tolist(),
        )
    return F.ctc_loss(scores, labels.to(labels_on), frames.to(labels_on), lengths.to(labels_on))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dropout = 0.1
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, tokens: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.position = nn.Parameter(torch.randn(length, width) / 50)
        self.blocks = nn.Sequential(
            *(Block(width) for _ in range(depth)), nn.LayerNorm(width), nn.Linear(width, tokens)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks(self.embedding(tokens) + self.position)


def images(full: bool) -> Tensor:
    return torch.randn(64, 3, 224, 224) if full else torch.randn(8, 3, 64, 64)


def resnet3d(full: bool) -> Task:
    clips = torch.randn(16, 3, 16, 112, 112) if full else torch.randn(4, 3, 8, 32, 32)
    return classification(torchvision.models.video.r3d_18(num_classes=10), clips)


def unet(full: bool) -> Task:
    return (
        regression(UNet(64), torch.randn(16, 3, 256, 256)) if full else regression(UNet(16), torch.randn(2, 3, 40, 56))
    )


def lstm_ctc(full: bool) -> Task:
    steps, batch, hidden = (200, 64, 512) if full else (24, 6, 48)
    return Task(Transcriber(80, hidden, 32), [torch.randn(steps, batch, 80)], ctc_loss)


def gpt(full: bool) -> Task:
    tokens, batch, length, width, depth = (8192, 8, 1024, 768, 12) if full else (256, 2, 160, 128, 2)
    return classification(GPT(tokens, length, width, depth), torch.randint(tokens, (batch, length)))


# Each takes whether to be of full size, for timing. ConvNeXt's own layer scale would hide its blocks.
MODELS: dict[str, Callable[[bool], Task]] = {
    "resnet50": lambda full: classification(torchvision.models.resnet50(num_classes=10), images(full)),
    "mobilenet_v3": lambda full: classification(torchvision.models.mobilenet_v3_large(num_classes=10), images(full)),
    "convnext": lambda full: classification(
        torchvision.models.convnext_tiny(num_classes=10, layer_scale=0.1), images(full)
    ),
    "resnet3d": resnet3d,
    "unet": unet,
    "lstm_ctc": lstm_ctc,
    "gpt": gpt,
}
