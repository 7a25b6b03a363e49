"""The CPU back end beside NumPy and SciPy, on the same cores. These rows touch no GPU."""

import os
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from contest import OURS, host_seconds
from table import Line, at_least, row

ROUNDS = 7
SETTLE_SECONDS = 0.15  # each side's idle threads spin for a while, and would slow the other's

GELU = "function(x) return 0.5 * x * (1 + gpu.tanh(0.7978845608 * (x + 0.044715 * x ^ 3))) end"


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else 'CPU'}, {len(os.sched_getaffinity(0))} cores, NumPy {np.__version__}"


def randn(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def compete(contest, body, arrays, side, peer, work, unit, goal):
    """Both sides make a new array. Lua's must equal the peer's, which is checked through the last of its tensors."""
    want = peer()
    got, tensors = np.full_like(want, np.nan), [torch.from_numpy(array) for array in arrays]
    contest.function_of(f"{'abcd'[len(arrays)]}:copy({body})", *tensors, torch.from_numpy(got))()
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < 1e-5:
        raise ValueError(f"WRONG RESULT: the error is {error:.2g}")
    rates = {}
    for name, run in {OURS: contest.function_of(f"({body}):free()", *tensors), side: peer}.items():
        time.sleep(SETTLE_SECONDS)
        run()
        times = [host_seconds(run)]
        while len(times) < (3 if times[0] > 0.1 else ROUNDS if times[0] > 0.01 else 5 * ROUNDS):
            times.append(host_seconds(run))
        rates[name] = work / statistics.median(times)
    return [Line(contest.row.name, rates.pop(OURS), unit, at_least(goal, side), rates, "auto")]


@row("cpu-gelu", "cpu")
def gelu(contest):
    x = randn(1 << 24)

    def peer():
        return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    return compete(contest, f"gpu.map({GELU}, a)", [x], "NumPy", peer, 2 * x.nbytes / 1e9, "GB/s", 1.5)


@row("cpu-softmax", "cpu")
def softmax(contest):
    from scipy import special

    x = randn(4096, 4096)
    return compete(contest, "gpu.softmax(a)", [x], "SciPy", lambda: special.softmax(x, 1), 2 * x.nbytes / 1e9, "GB/s", 1.5)


@row("cpu-conv2d", "cpu")
def conv2d(contest):
    from scipy import ndimage

    image, weights = randn(2048, 2048), randn(7, 7)

    def peer():
        return ndimage.correlate(image, weights, mode="constant")

    return compete(contest, "gpu.conv2d(a, b)", [image, weights], "SciPy", peer, 2 * image.nbytes / 1e9, "GB/s", 1.5)


@row("cpu-matmul-row", "cpu", 1, 4096)
@row("cpu-matmul-1024", "cpu", 1024, 1024)
def matmul(contest, rows, side):
    a, b = randn(rows, side), randn(side, side)
    return compete(contest, "gpu.matmul(a, b)", [a, b], "NumPy", lambda: a @ b, 2e-9 * rows * side**2, "GFLOP/s", 0.6)
