"""Models with one operator or one activation that is too large for a small device."""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    """A transformer's layer. Its attention is written out unless it is `fused`."""

    def __init__(self, width: int, heads: int, fused: bool, causal: bool) -> None:
        super().__init__()
        self.heads, self.fused, self.causal = heads, fused, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def apart(self, x: Tensor) -> Tensor:
        return x.view(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        query, key, value = self.apart(self.query(normed)), self.apart(self.key(normed)), self.apart(self.value(normed))
        if self.fused:
            attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        else:
            attended = (query * query.size(-1) ** -0.5 @ key.transpose(2, 3)).softmax(-1) @ value
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        fed: Tensor = self.down(nn.functional.gelu(self.up(self.norm2(x))))
        return x + fed


def transformer(width: int, heads: int, layers: int, fused: bool = False, causal: bool = False) -> nn.Module:
    return nn.Sequential(*(Block(width, heads, fused, causal) for _ in range(layers))).eval()


def two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for each in (inputs, outputs):
        convolution = nn.Conv2d(each, outputs, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight)  # Otherwise the deep levels would add next to nothing.
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """With the defaults it is the usual U-Net of 31 million weights, with padding and batch norm."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.first = two_convolutions(3, width)
        self.downs = nn.ModuleList(two_convolutions(each, 2 * each) for each in widths[:-1])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.merges = nn.ModuleList(two_convolutions(2 * each, each) for each in widths[-2::-1])
        self.last = nn.Conv2d(width, 2, 1)
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(image)
        skips = []
        for down in self.downs:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.ups, self.merges, strict=False):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        classes: Tensor = self.last(x)
        return classes


class Recommender(nn.Module):
    """A DLRM whose first table is far larger than the others."""

    def __init__(self, rows: int, width: int = 16, mode: str = "sum") -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(each, width, mode=mode) for each in (rows, 50, 30))
        self.bottom, self.top = nn.Linear(13, width), nn.Linear(width + 16, 1)
        self.eval()

    def forward(self, dense: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        vectors = [self.bottom(dense).relu()]
        for at, table in enumerate(self.tables):
            vectors.append(table(ids[at]))
        matrix = torch.stack(vectors, 1)
        products = torch.bmm(matrix, matrix.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([vectors[0], products], 1)), vectors[1]
