"""Models with one operator or one activation that is too large for a small device."""

import torch
from torch import nn


class Block(nn.Module):
    """A transformer's layer. Its attention is written out unless it is `fused`."""

    def __init__(self, width, heads, fused, causal):
        super().__init__()
        self.heads, self.fused, self.causal = heads, fused, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def apart(self, x):
        return x.view(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)

    def forward(self, x):
        normed = self.norm1(x)
        query, key, value = self.apart(self.query(normed)), self.apart(self.key(normed)), self.apart(self.value(normed))
        if self.fused:
            attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        else:
            attended = (query * query.size(-1) ** -0.5 @ key.transpose(2, 3)).softmax(-1) @ value
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def transformer(width, heads, layers, fused=False, causal=False):
    return nn.Sequential(*(Block(width, heads, fused, causal) for _ in range(layers))).eval()


def two_convolutions(inputs, outputs):
    layers = []
    for each in (inputs, outputs):
        layers += [nn.Conv2d(each, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        nn.init.kaiming_normal_(layers[-3].weight)  # Otherwise the deep levels would add next to nothing.
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """With the defaults it is the usual U-Net of 31 million weights, with padding and batch norm."""

    def __init__(self, width=64, depth=4):
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.first = two_convolutions(3, width)
        self.downs = nn.ModuleList(two_convolutions(each, 2 * each) for each in widths[:-1])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.merges = nn.ModuleList(two_convolutions(2 * each, each) for each in widths[-2::-1])
        self.last = nn.Conv2d(width, 2, 1)
        self.eval()

    def forward(self, image):
        x = self.first(image)
        skips = []
        for down in self.downs:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.ups, self.merges, strict=False):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.last(x)


class Recommender(nn.Module):
    """A DLRM whose first table is far larger than the others."""

    def __init__(self, rows, width=16, mode="sum"):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(each, width, mode=mode) for each in (rows, 50, 30))
        self.bottom, self.top = nn.Linear(13, width), nn.Linear(width + 16, 1)
        self.eval()

    def forward(self, dense, ids):
        vectors = [self.bottom(dense).relu()]
        for at, table in enumerate(self.tables):
            vectors.append(table(ids[at]))
        matrix = torch.stack(vectors, 1)
        products = torch.bmm(matrix, matrix.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([vectors[0], products], 1)), vectors[1]
