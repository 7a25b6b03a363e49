"""The array library: selecting, searching, statistics and layers, at sizes drawn from a seed."""

import itertools
import math
import random
import statistics

import torch
import torch.nn.functional as F
from array_cases import Case, Drawing, enter_if_right, lua_list
from contest import FLUSH_BYTES
from sweep import log_uniform, sweep

FLOATS = {torch.float32: 6, torch.bfloat16: 3, torch.float16: 1}  # how often each is drawn
NUMBERS = {torch.float32: 5, torch.float64: 1, torch.int32: 2, torch.int64: 2}
ROUNDS, HEAD_START = 15, 1 << 21  # in device cycles

# Each kind returns its case, and then any other ways in which PyTorch can do it, by name.


def mask(draw):
    x = draw.dense(draw.shape(1, 3), draw.one_of({**NUMBERS, torch.bfloat16: 2}))
    picks_rows = x.dim() > 1 and draw.rng.random() < 0.3
    chosen = torch.rand(x.shape[:-1] if picks_rows else x.shape, device=x.device) < draw.rng.uniform(0.02, 0.9)
    chosen.view(-1)[0] = True
    return Case("a[b]", [x, chosen], lambda a, b: a[b]), {} if picks_rows else {"masked_select": torch.masked_select}


def unique(draw):
    """Labels from a short range, or else measurements, which have to be sorted."""
    distinct, spread = log_uniform(draw.rng, 16, draw.size), draw.rng.choice([1, 31.7])
    x = (torch.randint(distinct, [draw.side(draw.size // 4)], device=draw.device) * spread).to(draw.one_of(NUMBERS))
    return Case("a:unique()", [x], torch.unique), {}


def searchsorted(draw):
    dtype = draw.one_of(NUMBERS)
    edges, values = (
        (torch.randn(count, device=draw.device, dtype=torch.float64) * 1e7).to(dtype)
        for count in (log_uniform(draw.rng, 16, draw.size // 4), draw.side(draw.size // 4))
    )
    tensors = [edges.sort().values, values]
    return Case("a:searchsorted(b)", tensors, torch.searchsorted, lambda a, b: torch.searchsorted(a, b) + 1), {}


def quantile(draw):
    draw.size //= 8  # PyTorch takes up to 2^24 elements
    x = draw.dense(draw.shape(1, 2), draw.one_of({torch.float32: 4, torch.float64: 1}))
    axis, q = draw.rng.randrange(x.dim()), draw.rng.choice([0.5, round(draw.rng.uniform(0.01, 0.99), 2)])
    below, share = divmod(q * (x.shape[axis] - 1), 1)

    def by_selection(a):
        low = a.kthvalue(int(below) + 1, axis).values
        return low.lerp(a.kthvalue(int(below) + 2, axis).values, share) if share else low

    case = Case(f"a:quantile({q}, {axis + 1})", [x], lambda a: a.quantile(q, axis, keepdim=True))
    return case, {"kthvalue": by_selection} if x.shape[axis] < 1 << 17 else {}  # it gives a line one block


def var(draw):
    x = draw.array(draw.shape(1, 4), draw.one_of(FLOATS))
    axes = sorted(draw.rng.sample(range(x.dim()), draw.rng.randint(1, max(x.dim() - 1, 1))))
    return Case(f"a:var({lua_list(axes, 1)})", [x], lambda a: a.var(axes, correction=0, keepdim=True)), {}


def on_images(draw, body, peer):
    """PyTorch takes the same memory, with channels last, or a copy with channels first."""
    channels = draw.rng.choice([3, 3, log_uniform(draw.rng, 16, 512, 8), log_uniform(draw.rng, 64, 512, 64)])
    side = min(log_uniform(draw.rng, 14, 1024), math.isqrt(draw.size // channels))
    height, width = (max(round(side * draw.rng.uniform(0.75, 1.25)), 4) for _ in range(2))
    x = draw.dense([max(draw.size // (height * width * channels), 1), height, width, channels], draw.one_of(FLOATS))
    planes = x.permute(0, 3, 1, 2).contiguous()
    case = Case(body(height, width), [x], lambda a: peer(a.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    return case, {"channels first": lambda _: peer(planes)}


def pool(draw):
    name = draw.rng.choice(["max_pool", "avg_pool"])
    size, stride, padding = draw.rng.choice([(2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1)])
    body, peer = f"a:{name}({size}, {{stride = {stride}, padding = {padding}}})", getattr(F, f"{name}2d")
    return on_images(draw, lambda *_: body, lambda a: peer(a, size, stride, padding))


def resize(draw):
    mode, scale = draw.rng.choice([("nearest", 2)] + [("linear", 2 ** draw.rng.uniform(-1.5, 1.5))] * 3)
    draw.size = int(draw.size / max(scale, 1) ** 2)
    theirs = {"nearest": "nearest-exact", "linear": "bilinear"}[mode]

    def sides(*given):
        return [max(round(side * scale), 1) for side in given]

    return on_images(
        draw,
        lambda *given: f"a:resize({lua_list(sides(*given))}, {{mode = '{mode}'}})",
        lambda a: F.interpolate(a, sides(*a.shape[2:]), mode=theirs),
    )


def cross_entropy(draw):
    classes = draw.side(log_uniform(draw.rng, 10, 1 << 17))
    logits = draw.dense([max(draw.size // classes, 1), classes], draw.one_of(FLOATS))
    ours, theirs = draw.indices(classes, [len(logits)])
    body = "a:cross_entropy(b, {keep = true})"
    return Case(body, [logits, ours], lambda a, _: F.cross_entropy(a, theirs).reshape(1)), {}


KINDS = [mask, unique, searchsorted, quantile, var, pool, resize, cross_entropy]
TURNS = itertools.cycle(KINDS)  # so that a few cases cover them all


def seconds_with_waits(runs):
    """The median device seconds of each run, after a flush of L2.

    Where the data decides a size, both sides wait for the device, and the time that it then stands idle counts.
    """
    flush, spans = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda"), {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name in random.sample(list(runs), len(runs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(HEAD_START)
            flush.zero_()
            start.record()
            runs[name]()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e3 for name, pairs in spans.items()}


# As in sweep-arrays, the few cases in which PyTorch is far slower would otherwise decide the mean.
@sweep("sweep-library", cases=64, mean=1.0, worst=0.7, timer=seconds_with_waits, ceiling=3)
def library(contest, rng):
    case, others = next(TURNS)(Drawing(rng, "cuda", log_uniform(rng, 1 << 21, 1 << 26)))
    return enter_if_right(contest, case, f"local _ <close> = {case.body}", others)
