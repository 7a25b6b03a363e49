"""Kernels that the library has no counterpart of, each beside the best that a user of PyTorch has."""

import math

import torch
import torch.nn.functional as F
import triton_kernels
from binding import BENCH
from contest import randn
from table import at_least, row
from torch.nn.attention import SDPBackend, sdpa_kernel

F32 = torch.float32
TOLERANCE = 1e-2


def ours(contest, job, configs, *args):
    contest.lua.run(f"jobs = dofile [==[{BENCH / 'applications.lua'}]==]")
    contest.ours(job, configs, *args)


def between(low, high, *shape):
    return randn(*shape, dtype=F32).uniform_(low, high)


@row("backward-128", "applications", 128, "64x128")
@row("backward-64", "applications", 64, "128x128")
def attention_backward(contest, width, configs):
    batch, heads, length = 4, 16, 4096
    q, k, v, go, o = (randn(batch * heads, length, width) for _ in range(5))
    lse, delta = (randn(batch * heads, length, dtype=F32) for _ in range(2))
    reference, future = q.new_empty(3, *q.shape, dtype=F32), q.new_ones(length, length, dtype=torch.bool).triu(1)
    for h in range(len(q)):
        leaves = [t[h].float().requires_grad_() for t in (q, k, v)]
        scores = (leaves[0] @ leaves[1].T / math.sqrt(width)).masked_fill(future, -math.inf)
        y = scores.softmax(1) @ leaves[2]
        o[h], lse[h] = y.detach(), scores.detach().logsumexp(1) / math.log(2)
        reference[:, h] = torch.stack(torch.autograd.grad(y, leaves, go[h].float()))
    gradients = torch.empty_like(reference, dtype=q.dtype)
    contest.expect(gradients, reference.view(3 * len(q), -1), TOLERANCE)  # by heads, since a first query's is 0
    sums = torch.empty_like(q, dtype=F32)
    ours(contest, "attention_backward", configs, q, k, v, o, go, lse, delta, sums, *gradients)

    *leaves, given = (t.view(batch, heads, length, width) for t in (q, k, v, go))
    leaves = [t.clone().requires_grad_() for t in leaves]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = F.scaled_dot_product_attention(*leaves, is_causal=True)
    contest.unchecked("cuDNN", lambda: torch.autograd.grad(y, leaves, given, retain_graph=True))
    return contest.throughput(5 * q.numel() * (length + 1), at_least(1, "cuDNN"))


@row("int4-1", "applications", 1)
@row("int4-16", "applications", 16)
def int4(contest, rows):
    n, k = 28672, 8192
    x, y, scales = randn(rows, k), randn(rows, n), between(0.01, 0.03, k // 128, n).bfloat16()
    digits = x.new_empty(n, k // 128, 2, 64, dtype=torch.uint8).random_(16)
    weights = (digits[:, :, 0] | digits[:, :, 1] << 4).view(n, -1)
    dense = (digits.view(n, -1, 128).float() - 8) * scales.T[:, :, None]
    contest.expect(y, x.float() @ dense.view(n, k).T, TOLERANCE)
    ours(contest, "int4", "128w4s4 128w4s6", x, weights, scales, y)
    size = weights.nbytes + scales.nbytes
    source, target = (weights.new_empty(size // 2) for _ in range(2))
    contest.unchecked("copy", lambda: target.copy_(source))
    return contest.bandwidth(size, at_least(0.75, "copy"))


@row("convolve-gather", "applications")
def convolve(contest):
    x, w, y = randn(256, 28, 28, 128), randn(128, 3, 3, 128), randn(256, 28, 28, 128)

    def cudnn(x, w):
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    patches = F.unfold(x.float().permute(0, 3, 1, 2), 3, padding=1)
    contest.expect(y, patches.mT @ w.float().permute(3, 1, 2, 0).flatten(0, 2), TOLERANCE)
    ours(contest, "convolve", "256x128x64", x, w.flatten(1), y)
    contest.peer("cuDNN", lambda: cudnn(x, w))
    return contest.throughput(2 * y.numel() * w[0].numel(), at_least(0.9, "cuDNN"))


@row("fft-1024", "applications", 1024, "4w4 32w1")
@row("fft-4096", "applications", 4096, "8w8 16w8")
def fft(contest, length, configs):
    x, y = (randn((1 << 25) // length, length, 2, dtype=F32) for _ in range(2))
    z = torch.view_as_complex(x)
    contest.expect(y, torch.view_as_real(torch.fft.fft(z.cdouble())).flatten(1), 1e-5)
    ours(contest, "fft", configs, x, y)
    contest.peer("cuFFT", lambda: torch.view_as_real(torch.fft.fft(z)))
    return contest.bandwidth(2 * x.nbytes, at_least(0.7, "cuFFT"))


@row("linear-attention", "applications")
def linear_attention(contest):
    q, k, v, out = (randn(128, 4096, 128) for _ in range(4))
    heads = zip(q.float(), k.float(), v.float())
    contest.expect(out, torch.stack([(q @ k.T).tril() @ v for q, k, v in heads]), TOLERANCE)
    ours(contest, "linear_attention", "64x128 64x128s2", q, k, v, out)
    contest.tuned("Triton", "64x64w4s3 64x128w8s3", triton_kernels.linear_attention, q, k, v, out)
    return contest.bandwidth(4 * q.nbytes, at_least(0.95, "Triton"))


@row("csr", "applications")
def csr(contest):
    """8 to 56 elements in each row, whose columns rise through a band about the diagonal."""
    n, gap = 1 << 21, 16
    x, y = randn(n, dtype=F32), randn(n, dtype=F32)
    counts = x.new_empty(n, dtype=torch.int64).random_(8, 57)
    offsets, rows = F.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
    places = torch.arange(len(rows), device=x.device) - offsets[rows]
    columns = (rows - 28 * gap).clamp(0, n - 57 * gap) + places * gap + torch.randint_like(rows, gap)
    values = randn(len(rows), dtype=F32)
    contest.expect(y, y.double().zero_().index_add_(0, rows, values.double() * x[columns]), 1e-5)
    offsets, columns = offsets.int(), columns.int()
    ours(contest, "csr", "32x16 32x8w2 64x8", offsets, columns, values, x, y)
    matrix = torch.sparse_csr_tensor(offsets, columns, values, (n, n))
    contest.peer("cuSPARSE", lambda: torch.mv(matrix, x))
    return contest.bandwidth(sum(t.nbytes for t in (offsets, columns, values, x, y)), at_least(0.95, "cuSPARSE"))


@row("block-scaled-f8", "applications")
def block_scaled(contest):
    n = 4096
    a, b = (randn(n, n).to(torch.float8_e4m3fn) for _ in range(2))
    a_scales, b_scales, out = between(0.5, 1.5, n // 128, n), between(0.5, 1.5, n // 128, n // 128), randn(n, n)
    left = a.float() * a_scales.T.repeat_interleave(128, 1)
    right = b.float() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    contest.expect(out, left @ right.T, TOLERANCE)
    ours(contest, "block_scaled", "256", a, b, a_scales, b_scales, out)
    contest.peer("cuBLAS", lambda: torch._scaled_mm(a, b.T, a_scales.T, b_scales.T, out_dtype=out.dtype))
    return contest.throughput(2 * n**3, at_least(0.95, "cuBLAS"))
