"""The programs of fusion.lua in PyTorch, with their inputs and sizes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Program:
    function: Callable
    inputs: Callable  # takes a Maker and a size, and returns the arguments
    sizes: list
    tolerance: float  # as a share of the greatest element
    cpu_divisor: int  # of a size's first number


PROGRAMS = {}


def program(inputs, *sizes, tolerance=1e-4, cpu_divisor=8):
    def declare(function):
        PROGRAMS[function.__name__] = Program(function, inputs, sizes, tolerance, cpu_divisor)
        return function

    return declare


class Maker:
    """Makes inputs on a device. An int64 tensor holds indices, in inputs and results alike."""

    def __init__(self, device):
        self.device = device

    def normal(self, *shape, scale=1):
        return torch.randn(shape, device=self.device) * scale

    def uniform(self, *shape, low=0, high=1):
        return torch.empty(shape, device=self.device).uniform_(low, high)

    def whole(self, *shape, below):
        return torch.randint(below, shape, device=self.device)

    def activations(self, *shape, scale=1):
        """In the dtype that a network would have: few processors compute in bf16."""
        return self.normal(*shape, scale=scale).to(torch.float32 if self.device == "cpu" else torch.bfloat16)


HALF_TOLERANCE = 0.03


def normal_cdf(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def options(make, n):
    return (
        make.uniform(n, low=5, high=30),
        make.uniform(n, low=1, high=100),
        make.uniform(n, low=0.25, high=10),
        0.02,
        0.3,
    )


@program(options, [3_141_593], [20_000_003])
def black_scholes(spot, strike, years, rate, volatility):
    spread = volatility * years.sqrt()
    d1 = (torch.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * torch.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def basket(make, paths, assets):
    return paths, make.uniform(assets, low=95, high=105), make.uniform(assets, low=0.2, high=0.5), 95.0


# The sides draw different numbers. The tolerance is over five standard errors at the CPU's sizes.
@program(basket, [4_000_037, 5], [1_000_003, 30], tolerance=0.02)
def monte_carlo(paths, spot, volatility, strike):
    noise = torch.randn(paths, len(spot), device=spot.device)
    final = spot * torch.exp(volatility * noise - 0.5 * volatility * volatility)
    return (final.mean(1, keepdim=True) - strike).clamp(min=0).mean(0, keepdim=True)


def interior(grid, *shifts):
    return grid[tuple(slice(1 + shift, side - 1 + shift) for shift, side in zip(shifts, grid.shape))]


# Rounding may move a pixel by one level.
@program(lambda make, *sides: [make.whole(*sides, 3, below=128).byte()], [2161, 3841], [5003, 4001], tolerance=0.005)
def sobel(image):
    grey = 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]

    def at(y, x):
        return interior(grey, y, x)

    across = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1)
    down = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1)
    return torch.sqrt(across * across + down * down).clamp(max=255).to(torch.uint8)


@program(
    lambda make, *sides: [make.uniform(*sides), make.uniform(*sides, high=0.5), 0.035, 0.06], [1502, 2002], [4099, 3001]
)
def gray_scott(u, v, feed, kill):
    def laplacian(a):
        return interior(a, -1, 0) + interior(a, 1, 0) + interior(a, 0, -1) + interior(a, 0, 1) - 4 * interior(a, 0, 0)

    U, V = interior(u, 0, 0), interior(v, 0, 0)
    reaction = U * V * V
    du = 0.16 * laplacian(u) - reaction + feed * (1 - U)
    dv = 0.08 * laplacian(v) + reaction - (feed + kill) * V
    U += du
    V += dv


@program(lambda make, *sides: [make.uniform(*sides), make.uniform(*sides), 0.1], [130, 202, 150], [301, 257, 333])
def heat(now, later, rate):
    def at(z, y, x):
        return interior(now, z, y, x)

    around = at(-1, 0, 0) + at(1, 0, 0) + at(0, -1, 0) + at(0, 1, 0) + at(0, 0, -1) + at(0, 0, 1)
    later[1:-1, 1:-1, 1:-1] = at(0, 0, 0) + rate * (around - 6 * at(0, 0, 0))


def clusters(make, points, centres, width):
    """Whole coordinates make the distances exact, so that the sides agree on the nearest."""
    return [make.whole(count, width, below=100).float() for count in (points, centres)]


@program(clusters, [200_003, 256, 3], [50_021, 100, 24], tolerance=1e-5, cpu_divisor=16)
def k_means(points, centres):
    offsets = points[:, None] - centres
    distances = (offsets * offsets).sum(2)
    return distances.argmin(1, keepdim=True), distances.amin(1, keepdim=True).mean(0, keepdim=True)


@program(lambda make, n: [make.normal(n, 3), make.uniform(n), 0.01], [3001], [7001], cpu_divisor=4)
def n_body(positions, masses, softening):
    offsets = positions - positions[:, None]
    inverse = ((offsets * offsets).sum(2, keepdim=True) + softening).rsqrt()
    return (offsets * (masses[:, None] * inverse**3)).sum(1)


@program(lambda make, *sides: [make.normal(*sides, scale=3) + 5], [500_009, 37], [10_007, 1500])
def standardise(x):
    centred = x - x.mean(0)
    return (centred / ((centred * centred).mean(0) + 1e-8).sqrt()).clamp(-3, 3)


def norm_inputs(make, rows, width):
    return [make.activations(rows, width) for _ in range(3)] + [make.activations(width) for _ in range(2)]


@program(norm_inputs, [12_345, 768], [3001, 5120], tolerance=HALF_TOLERANCE)
def gated_norm(x, residual, gate, weight, bias):
    total = x + residual
    centred = total.float() - total.float().mean(1, keepdim=True)
    normal = centred * ((centred * centred).mean(1, keepdim=True) + 1e-5).rsqrt()
    return total, (normal.to(x.dtype) * weight + bias) * F.silu(gate)


def mlp_inputs(make, rows, width, hidden):
    matrices = [make.activations(n, k, scale=k**-0.5) for n, k in [(hidden, width), (hidden, width), (width, hidden)]]
    return make.activations(rows, width), make.activations(width), *matrices


@program(mlp_inputs, [77, 2048, 5632], [3001, 1152, 4304], tolerance=HALF_TOLERANCE, cpu_divisor=16)
def gated_mlp(x, weight, gate, up, down):
    normal = F.rms_norm(x, weight.shape, weight, 1e-5)
    return x + (F.silu(normal @ gate.T) * (normal @ up.T)) @ down.T


def classes(make, rows, count):
    return make.activations(rows, count, scale=3), make.whole(rows, below=count), 0.1


@program(classes, [1023, 50_257], [30_011, 1000], cpu_divisor=16)
def cross_entropy(logits, labels, smoothing):
    shifted = logits.float() - logits.amax(1, keepdim=True)
    log_p = shifted - shifted.exp().sum(1, keepdim=True).log()
    losses = -(1 - smoothing) * log_p.gather(1, labels[:, None]) - smoothing * log_p.mean(1, keepdim=True)
    return losses, losses.mean(0, keepdim=True)


def rotary_inputs(make, length, batch, heads, width):
    """As a projection leaves them, q and k have a token's heads side by side."""
    q, k = (make.activations(batch, length, count, width).transpose(1, 2) for count in (heads, heads // 4))
    angles = make.activations(length, width, scale=3)
    return q, k, angles.cos(), angles.sin()


@program(rotary_inputs, [1531, 3, 32, 128], [777, 7, 12, 80], tolerance=HALF_TOLERANCE)
def rotary(q, k, cos, sin):
    def rotate(x):
        half = x.shape[3] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], 3) * sin

    return rotate(q), rotate(k)


def tokens(make, length, batch, words, width):
    tables = [make.activations(*shape) for shape in [(words, width), (2048, width), [width], [width]]]
    return make.whole(batch, length, below=words), *tables


@program(tokens, [509, 61, 30_522, 768], [2001, 5, 20_011, 1600], tolerance=HALF_TOLERANCE)
def embedding(ids, words, places, weight, bias):
    return F.layer_norm(words[ids] + places[: ids.shape[1]], weight.shape, weight, bias)


def network(make, width):
    """A hundred parameters: five matrices and five vectors in each of ten layers."""
    sides = [(3 * width, width), (width, width), (4 * width, width), (4 * width, width), (width, 4 * width)]
    shapes = [shape for matrix in sides for shape in (matrix, matrix[:1])] * 10
    signed = functools.partial(make.normal, scale=0.02)
    positive = functools.partial(make.uniform, low=1e-4, high=1e-3)
    return *([draw(*shape) for shape in shapes] for draw in (signed, signed, signed, positive)), 0.001


# These are the calls of torch.optim, which torch.compile joins into a few kernels. It does not do so for a loop.
@program(network, [100], [360], cpu_divisor=2)
def adam(parameters, gradients, means, squares, rate):
    torch._foreach_lerp_(means, gradients, 0.1)
    torch._foreach_mul_(squares, 0.999)
    torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, 1e-8)
    torch._foreach_addcdiv_(parameters, means, roots, -rate)


def chain(x, weight, operations):
    for _ in range(operations // 10):
        y = torch.tanh(x * weight + 0.5)
        y = y - y.mean(1, keepdim=True)
        x = 0.5 * x + y / (y.abs() + 1)
    return x
