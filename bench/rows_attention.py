"""Attention in bf16."""

import math

import torch
import torch.nn.functional as F
import triton_kernels
from contest import randn
from table import at_least, row
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = 4, 32, 4096, 128
WINDOW = 1024
TOLERANCE = 1e-2


def tensors():
    return [randn(*SHAPE) for _ in range(4)]


def visible(q, window):
    """For each query and key, whether the key is among the last `window` up to the query's own."""
    length = q.shape[2]
    return q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)


def expect(contest, q, k, v, out, mask, bias=0):
    """Sets the reference, in f32, and returns the operations that the unmasked scores and their products take."""
    offset = torch.where(mask, 0.0, -math.inf) + bias
    scale = q.shape[3] ** -0.5
    batches = zip(q.float(), k.float(), v.float())
    reference = [torch.add(offset, q @ k.mT, alpha=scale).softmax(-1) @ v for q, k, v in batches]
    contest.expect(out, torch.stack(reference), TOLERANCE)
    return 4 * q.numel() * mask.sum().item() / q.shape[2]


def beside_cudnn(contest, q, k, v, out, causal):
    def cudnn():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    operations = expect(contest, q, k, v, out, visible(q, q.shape[2]) | (not causal))
    contest.peer("cuDNN", cudnn)
    return operations


@row("attention-causal", "hopper", True)
@row("attention-full", "hopper", False)
def attention(contest, causal):
    args = *tensors(), causal
    operations = beside_cudnn(contest, *args)
    contest.ours("attention", "128x128 128x64", *args)
    contest.tuned("Triton", "128x128w8s3 128x64w8s3 64x64w4s3", triton_kernels.attention, *args)
    contest.cutile("attention", *args)
    return contest.throughput(operations, at_least(1, "cuDNN", "Triton"))


@row("library-attention-causal", "hopper", True)
@row("library-attention-full", "hopper", False)
def library_attention(contest, causal):
    args = *tensors(), causal
    operations = beside_cudnn(contest, *args)
    contest.library("library_attention", *args)
    return contest.throughput(operations, at_least(1, "cuDNN"))


@row("library-attention-width-256", "hopper", 256)
@row("library-attention-width-96", "hopper", 96)
@row("library-attention-width-64", "hopper", 64)
def other_width(contest, width):
    args = *(randn(*SHAPE[:3], width) for _ in range(4)), False
    operations = beside_cudnn(contest, *args)
    contest.library("library_attention", *args)
    return contest.throughput(operations, None)


@row("library-attention-one-query", "hopper")
def one_query(contest):
    batch, heads, _, width = SHAPE
    q, out = (randn(batch, heads, 1, width) for _ in range(2))
    k, v = (randn(*SHAPE) for _ in range(2))
    contest.expect(out, (q.float() @ k.float().mT * width**-0.5).softmax(-1) @ v.float(), TOLERANCE)
    contest.peer("PyTorch", lambda: F.scaled_dot_product_attention(q, k, v))
    contest.library("library_attention", q, k, v, out, False)
    return contest.bandwidth(4 * k.numel(), at_least(0.95, "PyTorch"))


@row("variant-window", "hopper")
def windowed(contest):
    q, k, v, out = tensors()
    bias = randn(q.shape[2], q.shape[2])
    operations = expect(contest, q, k, v, out, visible(q, WINDOW), bias)
    args = q, k, v, bias, out, WINDOW
    contest.ours("windowed", "128x128 128x64", *args)
    contest.tuned("Triton", "128x128w8s2 128x64w8s3 64x64w4s2", triton_kernels.windowed, *args)
    return contest.throughput(operations, at_least(1, "Triton"))
