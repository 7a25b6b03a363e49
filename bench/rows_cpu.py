"""The CPU back end beside PyTorch, on the same cores. These rows touch no GPU."""

import functools
import math
import os
import re
import statistics
import time
from pathlib import Path

import array_cases
import torch
import torch.nn.functional as F
from array_cases import Case
from contest import OURS, host_seconds
from sweep import log_uniform, sweep
from table import Line, at_least, row

SETTLE_SECONDS = 0.03  # each side's idle threads spin for a while, and would slow the other's
ROW_SECONDS, CASE_SECONDS = 0.1, 0.02  # for which a side is timed in a turn, within ROUNDS
TURNS = 3  # threads that wake on one core may stay there for some ticks, at a hundredth of their speed
ROUNDS = range(3, 1001)
BATCH_SECONDS = 200e-6

GELU = "function(x) return 0.5 * x * (1 + gpu.tanh(0.7978845608 * (x + 0.044715 * x ^ 3))) end"


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else 'CPU'}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}"


def repeat(run, count):
    """Each side loops in its own language. Entering Lua from Python compiles a chunk, which is no part of the work."""
    if hasattr(run, "repeat"):
        return run.repeat(count)
    for _ in range(count):
        run()


def time_in_turn(runs, seconds=CASE_SECONDS):
    """The median seconds of each run in its best turn. One side goes after the other."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    best = {}
    for name, run in list(runs.items()) * TURNS:
        time.sleep(SETTLE_SECONDS)
        times, count, spent = [], 1, 0
        while len(times) < ROUNDS[0] or len(times) < ROUNDS[-1] and spent < seconds:
            batch = host_seconds(functools.partial(repeat, run, count))
            times.append(batch / count)
            count, spent = math.ceil(BATCH_SECONDS / times[-1]), spent + batch
        best[name] = min(statistics.median(times), best.get(name, math.inf))
    return best


def enter(contest, case):
    """Both sides make a new array. Ours must be close to PyTorch's in f64."""
    array_cases.check(contest, case)
    contest.unchecked(OURS, contest.function_of(f"({case.body}):free()", *case.tensors))
    contest.unchecked("PyTorch", lambda: case.peer(*case.tensors))


def compete(contest, case, work, unit):
    enter(contest, case)
    rates = {side: work / seconds for (side, _), seconds in time_in_turn(contest.runs, ROW_SECONDS).items()}
    return [Line(contest.row.name, rates.pop(OURS), unit, at_least(1, "PyTorch"), rates, "auto")]


@row("cpu-gelu", "cpu")
def gelu(contest):
    x = torch.randn(1 << 24)
    case = Case(f"gpu.map({GELU}, a)", [x], lambda a: F.gelu(a, approximate="tanh"))
    return compete(contest, case, 2 * x.nbytes / 1e9, "GB/s")


@row("cpu-softmax", "cpu")
def softmax(contest):
    x = torch.randn(4096, 4096)
    return compete(contest, Case("gpu.softmax(a)", [x], lambda a: a.softmax(1)), 2 * x.nbytes / 1e9, "GB/s")


@row("cpu-conv2d", "cpu")
def conv2d(contest):
    image, weights = torch.randn(2048, 2048), torch.randn(7, 7)
    case = Case("gpu.conv2d(a, b)", [image, weights], lambda a, b: F.conv2d(a[None], b[None, None], padding=3)[0])
    return compete(contest, case, 2 * image.nbytes / 1e9, "GB/s")


@row("cpu-matmul-row", "cpu", 1, 4096)
@row("cpu-matmul-1024", "cpu", 1024, 1024)
def matmul(contest, rows, side):
    case = Case("gpu.matmul(a, b)", [torch.randn(rows, side), torch.randn(side, side)], torch.matmul)
    return compete(contest, case, 2e-9 * rows * side**2, "GFLOP/s")


def product(rng):
    """A linear layer on one row or a few, or any product; b lies either way round."""
    m = rng.choice([1, log_uniform(rng, 2, 16), log_uniform(rng, 16, 2048), log_uniform(rng, 16, 2048)])
    n, k = (log_uniform(rng, 64, 4096 if m <= 16 else 2048, rng.choice([1, 8, 64])) for _ in range(2))
    dtype = rng.choice([torch.float32] * 4 + [torch.float64])
    b = torch.randn(k, n, dtype=dtype) if rng.random() < 0.5 else torch.randn(n, k, dtype=dtype).mT
    return Case("gpu.matmul(a, b)", [torch.randn(m, k, dtype=dtype), b], torch.matmul)


def attention(rng):
    """As many queries as keys, or one query; several heads may share their keys."""
    width, shared, decodes = rng.choice([40, 64, 64, 80, 128, 128]), rng.choice([1, 1, 4]), rng.random() < 0.3
    keys, batch, heads = log_uniform(rng, 77, 4096 if decodes else 1024), rng.choice([1, 2]), rng.choice([8, 12, 16])
    causal = not decodes and rng.random() < 0.5
    q = torch.randn(batch, heads, 1 if decodes else keys, width)
    k, v = (torch.randn(batch, heads // shared, keys, width) for _ in range(2))
    return Case(
        f"gpu.attention(a, b, c, {{causal = {str(causal).lower()}}})",
        [q, k, v],
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=shared > 1),
    )


@sweep("sweep-cpu", cases=100, mean=1.0, worst=0.6, group="cpu", timer=time_in_turn)
def any_work(contest, rng):
    draw = rng.choices([None, product, attention], [7, 2, 1])[0]
    if not draw:
        return array_cases.enter_case(contest, rng, "cpu", 1 << 18, 1 << 24)
    case = draw(rng)
    label = f"{case.body} of {', '.join(map(array_cases.describe, case.tensors))}"
    contest.announce(label)
    enter(contest, case)
    return label
