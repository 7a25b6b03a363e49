"""Writes layers_expected.json: PyTorch's gradients for the layers that layers_spec.lua calls."""

import json
import math
import pathlib

import torch
import torch.nn.functional as F


def array(shape, phase=0):
    """As in differences.lua."""
    places = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64)
    return (2 * ((places * 0.6180339887 + phase * 0.2137) % 1) - 1).reshape(shape)


def channels_last(f):
    return lambda *arrays: f(*(a.movedim(-1, 1) for a in arrays)).movedim(1, -1)


def attend(q, k, v, bias):
    bias = bias.masked_fill(torch.ones(3, 4, dtype=torch.bool).triu(2), -math.inf)
    return F.scaled_dot_product_attention(q, k, v, bias, scale=0.7, enable_gqa=True)


IMAGE = 1, 5, 4, 1
CASES = {
    "attention": (attend, (1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 3), (3, 4)),
    "conv": (channels_last(lambda x, w: F.conv2d(x, w, None, (2, 1), 1, (1, 2), 2)), (1, 4, 3, 4), (2, 3, 2, 2)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [5], w, b), (2, 5), (5,), (5,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, [5], w, 1e-5), (2, 5), (5,)),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.tensor([3, 0, 3])), (3, 4)),
    "max_pool": (channels_last(lambda x: F.max_pool2d(x, 3, 2, 1)), IMAGE),
    "avg_pool": (channels_last(lambda x: F.avg_pool2d(x, 3, 2, 1)), IMAGE),
    "linear": (channels_last(lambda x: F.interpolate(x, (7, 2), mode="bilinear")), IMAGE),
    "nearest": (channels_last(lambda x: F.interpolate(x, (7, 2), mode="nearest-exact")), IMAGE),
}

lines = []
for name, (f, *shapes) in CASES.items():
    arrays = [array(shape, n).requires_grad_() for n, shape in enumerate(shapes, 1)]
    result = f(*arrays)
    gradients = torch.autograd.grad(result, arrays, array(result.shape))
    lines.append(f'"{name}": {json.dumps([g.round(decimals=9).tolist() for g in gradients])}')
pathlib.Path(__file__).with_name("layers_expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
