"""Matrix products, in bf16 unless named. A layout such as "nt" says for each operand whether it is transposed."""

import statistics

import torch
import torch.nn.functional as F
import triton_kernels
from contest import randn
from sweep import log_uniform, sweep
from table import Line, at_least, row

SIDE = 4096
ROW_SIDE = 8192
BF16_TOLERANCE = 8e-3
H100_BANDWIDTH = 3350  # GB/s

# name: M, N, K, layout, batch
MODELS = {
    "llama-qkv": (4096, 6144, 4096, "nt"),  # Llama 3 8B, 4096 tokens
    "llama-up": (4096, 14336, 4096, "nt"),
    "llama-down": (4096, 4096, 14336, "nt"),
    "llama-decode": (64, 14336, 4096, "nt"),  # one token for each of 64 sequences
    "gpt2-mlp": (8192, 3072, 768, "nn"),
    "gpt2-logits": (1024, 50257, 768, "nt"),
    "vit-mlp": (12608, 768, 3072, "nt"),  # ViT-B/16, 64 images of 197 patches
    "resnet-1x1": (200704, 256, 64, "nn"),  # ResNet-50, 64 images of 56 x 56
    "bert-gradient": (1024, 4096, 16384, "tn"),  # BERT-large, the gradient of a weight
    "bert-scores": (512, 512, 64, "nt", 512),  # 32 sequences of 16 heads
    "t5-mlp": (4096, 1024, 4096, "tt"),  # T5-large, with activations stored by feature
    "deepseek-experts": (384, 1408, 2048, "nn", 64),  # DeepSeek-V2-Lite
}


def operands(m, n, k, layout="nn", *batch, dtype=torch.bfloat16):
    def matrix(rows, columns, letter):
        return randn(*batch, rows, columns, dtype=dtype) if letter == "n" else matrix(columns, rows, "n").mT

    return matrix(m, k, layout[0]), matrix(k, n, layout[1]), matrix(m, n, "n")


def beside_cublas(contest, a, b, c, tolerance=BF16_TOLERANCE, tf32=False):
    def cublas():
        torch.backends.cuda.matmul.allow_tf32 = tf32
        torch.matmul(a, b, out=c)
        torch.backends.cuda.matmul.allow_tf32 = False

    contest.expect(c, a.double() @ b.double(), tolerance)
    contest.peer("cuBLAS", cublas)


@row("mma-sync", "basics", environment={"GPUTILE_ARCH": "sm_90"})
def mma_sync(contest):
    a, b, c = operands(SIDE, SIDE, SIDE)
    beside_cublas(contest, a, b, c)
    contest.ours("matmul", "128x256x64 128x128x64 128x128x32", a, b, c)
    return contest.throughput(2 * SIDE**3, at_least(0.5, "cuBLAS"))


@row("matmul-8192", "hopper", 8192)
@row("matmul-4096", "hopper", 4096)
@row("matmul-2048", "hopper", 2048)
@row("matmul-1024", "hopper", 1024)
def matmul(contest, side):
    a, b, c = operands(side, side, side)
    small = side <= 1024
    beside_cublas(contest, a, b, c)
    contest.ours("matmul", "64x128x64 128x128x64" if small else "128x256x64 128x128x64", a, b, c)
    configs = "64x128x64w4s4 128x128x64w8s4" if small else "128x256x64w8s3 128x128x64w4s3"
    contest.tuned("Triton", configs, triton_kernels.matmul, a, b, c)
    contest.cutile("matmul", a, b, c)
    return contest.throughput(2 * side**3, at_least(0.97, "cuBLAS"))


def model(contest, *shape):
    a, b, c = operands(*shape)
    beside_cublas(contest, a, b, c)
    contest.library("library_matmul", a, b, c)
    return contest.throughput(2 * c.numel() * a.shape[-1], at_least(0.7, "cuBLAS"))


for name, shape in MODELS.items():
    row(f"model-{name}", "hopper", *shape)(model)


def summarise_models(lines):
    """The geometric mean and the worst of the models' shapes, if all were measured."""
    measured = [line for line in lines if line.name.startswith("model-") and line.value and "cuBLAS" in line.peers]
    if len(measured) < len(MODELS):
        return []
    ours = statistics.geometric_mean(line.value for line in measured)
    theirs = statistics.geometric_mean(line.peers["cuBLAS"] for line in measured)
    worst = min(measured, key=lambda line: line.value / line.peers["cuBLAS"])
    return [
        Line("models, geometric mean", ours, worst.unit, at_least(0.95, "cuBLAS"), {"cuBLAS": theirs}),
        Line("models, worst", worst.value, worst.unit, worst.goal, worst.peers, worst.name),
    ]


@row("awkward-3000", "hopper", 3000)
@row("awkward-1536", "hopper", 1536)
def awkward(contest, side):
    """1536 fills the multiprocessors badly with any tile, and the rows of 3000 start inside a memory sector."""
    return model(contest, side, side, side)


@row("bias-gelu", "hopper")
def bias_gelu(contest):
    x, w, y = operands(SIDE, SIDE, SIDE, "nt")
    w /= SIDE**0.5
    bias = randn(SIDE)
    contest.expect(y, F.gelu(x.double() @ w.double() + bias.double(), approximate="tanh"), BF16_TOLERANCE)
    contest.ours("bias_gelu", "128x256x64 128x128x64", x, w, bias, y)
    contest.peer("PyTorch", lambda: F.gelu(F.linear(x, w.T, bias), approximate="tanh"))
    contest.peer("cuBLASLt", lambda: torch._addmm_activation(bias, x, w, use_gelu=True))  # fused, as ours is
    return contest.throughput(2 * SIDE**3, at_least(1, "PyTorch"))


def enter_f8(contest, m, n, k):
    a, b, c = operands(m, n, k, "nt")
    a, b = a.to(torch.float8_e4m3fn), b.T.to(torch.float8_e4m3fn).T
    one = c.new_ones((), dtype=torch.float32)
    contest.expect(c, a.float().double() @ b.float().double(), BF16_TOLERANCE)
    contest.library("library_matmul", a, b, c)
    for config, fast in ("exact", False), ("fast", True):
        options = {"scale_a": one, "scale_b": one, "out_dtype": c.dtype, "use_fast_accum": fast}
        contest.peer("cuBLAS", lambda options=options: torch._scaled_mm(a, b, **options), config)


@row("dtype-f8", "hopper")
def f8(contest):
    enter_f8(contest, SIDE, SIDE, SIDE)
    return contest.throughput(2 * SIDE**3, at_least(0.85, "cuBLAS"))


@row("dtype-f32", "hopper", "nn", False)
@row("dtype-tf32-nt", "hopper", "nt", True)
@row("dtype-tf32-nn", "hopper", "nn", True)
def f32(contest, layout, tf32):
    a, b, c = operands(SIDE, SIDE, SIDE, layout, dtype=torch.float32)
    beside_cublas(contest, a, b, c, 2e-3 if tf32 else 1e-5, tf32)
    contest.library("library_matmul", a, b, c, tf32)
    return contest.throughput(2 * SIDE**3, at_least(0.8, "cuBLAS"))


@row("one-row-nt", "hopper", "nt")
@row("one-row-nn", "hopper", "nn")
def one_row(contest, layout):
    a, b, c = operands(1, ROW_SIDE, ROW_SIDE, layout)
    beside_cublas(contest, a, b, c)
    contest.library("library_matmul", a, b, c)
    return contest.bandwidth(2 * b.numel(), at_least(0.95, "cuBLAS"))


@row("decoding-products", "hopper")
def decoding(contest):
    """The fused products of one step of Llama 3.2 1B, with the queries in the place of attention's result."""
    layers, width, shared, hidden, words = 16, 2048, 512, 8192, 128256
    sides = [(width, width), (shared, width), (shared, width), (width, width), (hidden, width), (hidden, width)]
    weights = [randn(layers, n, k) / (2 * k**0.5) for n, k in [*sides, (width, hidden)]]
    start, logits, scales, head = randn(1, width), randn(1, words), randn(width), randn(words, width)
    x = start.float()
    for q, _, _, o, gate, up, down in zip(*weights, strict=True):
        x = x + F.rms_norm(x, [width], scales.float(), 1e-5) @ q.T.float() @ o.T.float()
        normal = F.rms_norm(x, [width], scales.float(), 1e-5)
        x = x + (F.silu(normal @ gate.T.float()) * (normal @ up.T.float())) @ down.T.float()
    contest.expect(logits, F.rms_norm(x, [width], scales.float(), 1e-5) @ head.T.float(), 4 * BF16_TOLERANCE)
    contest.library("decoding", start, logits, scales, *weights, head)
    return contest.bandwidth(2 * sum(w.numel() for w in [*weights, head]), at_least(0.78 * H100_BANDWIDTH))


@row("variant-gated", "hopper")
def gated(contest):
    x, y = randn(SIDE, SIDE), randn(SIDE, SIDE)
    w_gate, w_up = (randn(SIDE, SIDE) / SIDE**0.5 for _ in range(2))
    contest.expect(y, F.silu(x.double() @ w_gate.double()) * (x.double() @ w_up.double()), BF16_TOLERANCE)
    contest.ours("gated", "128x128x64 128x64x64", x, w_gate, w_up, y)
    contest.tuned("Triton", "128x128x64w8s3 128x128x64w8s4 128x64x64w4s3", triton_kernels.gated, x, w_gate, w_up, y)
    contest.peer("PyTorch", lambda: F.silu(x @ w_gate) * (x @ w_up))
    return contest.throughput(4 * SIDE**3, at_least(1, "Triton"))


@row("variant-dequantise", "hopper")
def dequantise(contest):
    group = 128
    x, y, scales = randn(SIDE, SIDE), randn(SIDE, SIDE), randn(SIDE // group, SIDE)
    w = torch.empty_like(x, dtype=torch.int8).random_(-128, 128)
    contest.expect(y, x.double() @ (w.double() * scales.double().repeat_interleave(group, 0)), BF16_TOLERANCE)
    contest.ours("dequantise", "256x128x64 128x128x64 128x256x64", x, w, scales, y)
    configs = "256x128x64w8s4 128x128x64w4s3 128x256x64w8s4"
    contest.tuned("Triton", configs, triton_kernels.dequantise, x, w, scales, y)
    return contest.throughput(2 * SIDE**3, at_least(1, "Triton"))


def drawn_product(contest, rng, dtype, tolerance, most=10_000):
    m, n, k = (log_uniform(rng, least, most, 8) for least in (16, 256, 256))
    layout = rng.choice(["nn", "nt"])
    a, b, c = operands(m, n, k, layout, dtype=dtype)
    beside_cublas(contest, a, b, c, tolerance)
    contest.library("library_matmul", a, b, c)
    return f"{m} x {n} x {k} {layout}"


@sweep("sweep-matmul", 60, 0.97, 0.85)
def sweep_bf16(contest, rng):
    return drawn_product(contest, rng, torch.bfloat16, BF16_TOLERANCE)


@sweep("sweep-f32", 24, 0.95, 0.7)
def sweep_f32(contest, rng):
    return drawn_product(contest, rng, torch.float32, 1e-5, 8000)


@sweep("sweep-f64", 24, 0.85, 0.6)
def sweep_f64(contest, rng):
    return drawn_product(contest, rng, torch.float64, 1e-13, 8000)


@sweep("sweep-linear", 60, 1.0, 0.9)
def sweep_linear(contest, rng):
    m, n, k = log_uniform(rng, 1, 8192), log_uniform(rng, 128, 16384, 128), log_uniform(rng, 128, 16384, 128)
    a, b, c = operands(m, n, k, "nt")
    beside_cublas(contest, a, b, c)
    contest.library("library_matmul", a, b, c)
    return f"{m} x {n} x {k}"


def drawn_batch(rng):
    """Batches of at most 2^39 multiply-adds, whose matrices hold at most 2^29 elements."""
    multiple = rng.choice([8, 64])
    m, n, k = (log_uniform(rng, least, 4096, multiple) for least in (16, 64, 64))
    most = min(512, (1 << 39) // (m * n * k), (1 << 29) // (m * n + n * k + k * m))
    return m, n, k, rng.choice(["nn", "nt"]), log_uniform(rng, 2, most)


@sweep("sweep-batched", 60, 0.97, 0.8)
def sweep_batched(contest, rng):
    m, n, k, layout, batch = drawn_batch(rng)
    a, b, c = operands(m, n, k, layout, batch)
    beside_cublas(contest, a, b, c)
    contest.library("library_matmul", a, b, c)
    return f"{batch} of {m} x {n} x {k} {layout}"


@sweep("sweep-f8", 24, 0.95, 0.7)
def sweep_f8(contest, rng):
    m, n, k = (log_uniform(rng, least, 10_000, 16) for least in (16, 256, 256))
    enter_f8(contest, m, n, k)
    return f"{m} x {n} x {k}"
