"""Rows that are bound by memory."""

import torch
import torch.nn.functional as F
import triton_kernels
from contest import OURS, convolved, randn
from table import at_least, row

LENGTH = 1 << 27
SOFTMAX_SHAPE = 16384, 4096
IMAGE_SIDE = 8192

ONE_PIXEL_A_THREAD = r"""
extern "C" __global__ void convolve(const float *x, float *y, const float *w, int W, int H, int K) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x, h = K / 2;
  if (r >= H || c >= W) return;
  float s = 0;
  for (int i = 0; i < K; i++)
    for (int j = 0; j < K; j++) {
      int rr = r + i - h, cc = c + j - h;
      if (rr >= 0 && rr < H && cc >= 0 && cc < W) s += x[rr * W + cc] * w[i * K + j];
    }
  y[r * W + c] = s;
}"""


def vectors(count):
    return [randn(LENGTH, dtype=torch.float32) for _ in range(count)]


@row("add", "basics")
def add(contest):
    a, b, c = vectors(3)
    contest.expect(c, a.double() + b.double(), 1e-6)
    contest.ours("add", "512 1024 4096", a, b, c)
    contest.peer("PyTorch", lambda: torch.add(a, b, out=c))
    contest.tuned("Triton", "1024w4 1024w8", triton_kernels.add, a, b, c)
    return contest.bandwidth(12 * LENGTH, at_least(0.97, "PyTorch", "Triton"))


@row("gelu", "basics")
def gelu(contest):
    x, y = vectors(2)
    contest.expect(y, F.gelu(x.double(), approximate="tanh"), 1e-5)
    contest.ours("gelu", "1024 2048 4096", x, y)
    contest.peer("PyTorch", lambda: torch.ops.aten.gelu.out(x, approximate="tanh", out=y))
    contest.tuned("Triton", "1024w4 2048w4", triton_kernels.gelu, x, y)
    return contest.bandwidth(8 * LENGTH, at_least(0.97, "PyTorch", "Triton"))


@row("dot", "basics")
def dot(contest):
    a, b = vectors(2)
    b += a / 1000  # keeps the sum away from 0, and still small enough for one lost tile to show
    out = a.new_empty(1)

    def from_zero(prepare):
        """Kernels that add to `out` pay for clearing it."""

        def prepare_both(config):
            launch = prepare(config, a, b, out)
            return lambda: (out.zero_(), launch())

        return prepare_both

    contest.expect(out, torch.dot(a.double(), b.double()), 2e-5)
    contest.tuned(OURS, "2048x8 4096x4 4096x8 2048x32", from_zero(lambda *args: contest.lua.job("dot", *args)))
    contest.peer("cuBLAS", lambda: torch.dot(a, b))
    contest.tuned("Triton", "2048x8w4 2048x32w4 4096x4w8", from_zero(triton_kernels.dot))
    return contest.bandwidth(8 * LENGTH, at_least(0.97, "cuBLAS", "Triton"))


@row("invert", "basics")
def invert(contest):
    before = randn(LENGTH).view(torch.uint8).random_(256)
    pixels = torch.empty_like(before)
    contest.expect(pixels, 255 - before.float(), 0, reset=lambda: pixels.copy_(before))
    contest.ours("invert", "4096 8192 16384", pixels)
    contest.peer("PyTorch", pixels.bitwise_not_)
    contest.tuned("Triton", "4096w4 8192w8", triton_kernels.invert, pixels)
    return contest.bandwidth(2 * pixels.numel(), at_least(0.97, "PyTorch", "Triton"))


@row("softmax", "basics")
def softmax(contest):
    x, y = randn(*SOFTMAX_SHAPE), randn(*SOFTMAX_SHAPE)
    # The plain kernel's tiles are bf16, so it may round after each of its steps.
    contest.expect(y, x.double().softmax(1), 2e-2)
    contest.ours("softmax", "auto w4 w8", x, y)
    contest.peer("PyTorch", lambda: torch.softmax(x, 1, out=y))
    contest.tuned("Triton", "w4 w8", triton_kernels.softmax, x, y)
    return contest.bandwidth(4 * x.numel(), at_least(0.97, "Triton"))


@row("convolve-7x7", "basics", 7, 4)
@row("convolve-3x3", "basics", 3, 2.2)
def convolve(contest, side, goal):
    import cupy

    n = IMAGE_SIDE
    image, out, weights = (randn(s, s, dtype=torch.float32) for s in (n, n, side))
    contest.expect(out, convolved(image, weights), 1e-5)
    contest.ours("convolve", "16x128 32x128 8x256", image, weights, out)
    naive = cupy.RawKernel(ONE_PIXEL_A_THREAD, "convolve")
    args = (image.data_ptr(), out.data_ptr(), weights.data_ptr(), *map(cupy.int32, (n, n, side)))
    contest.peer("naive", lambda: naive((n // 32, n // 8), (32, 8), args))
    return contest.bandwidth(8 * image.numel(), at_least(goal, "naive"))
