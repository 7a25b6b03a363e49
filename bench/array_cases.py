"""Draws an operation on whole arrays, with its rank, sides, strides and dtype, for any device."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from binding import DTYPES
from contest import OURS
from sweep import log_uniform

FLOATS = {torch.float32: 9, torch.bfloat16: 5, torch.float16: 2, torch.float64: 1}  # how often each is drawn
NUMBERS = {**FLOATS, torch.int32: 1, torch.int64: 1, torch.uint8: 1}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3}  # of the greatest element
USUAL_TOLERANCE = 1e-4


@dataclass
class Case:
    body: str  # a Lua expression in a, b and c
    tensors: list
    peer: Callable  # takes the tensors
    reference: Callable | None = None  # what we must give, if that is not what the peer does
    checked: str | None = None  # the expression that must give it, if that is not the body


def lua_list(numbers, first=0):
    return "{" + ", ".join(str(number + first) for number in numbers) + "}"


class Drawing:
    """The parts of a case. Its largest array has about `size` elements."""

    def __init__(self, rng, device, size):
        self.rng, self.device, self.size = rng, device, size

    def one_of(self, weights):
        return self.rng.choices(list(weights), weights.values())[0]

    def side(self, about):
        """As often a round number as not."""
        multiple = self.rng.choice([1, 1, 8, 64])
        return max(round(about / multiple), 1) * multiple if about >= multiple else max(round(about), 2)

    def shape(self, least_rank=1, most_rank=5):
        """One side in five is as short as a pixel's channels."""
        rng, left, sides = self.rng, self.size, []
        for axes_left in range(rng.randint(least_rank, most_rank), 1, -1):
            share = rng.uniform(0.3, 1.7) / axes_left
            sides.append(rng.randint(2, 7) if rng.random() < 0.2 else self.side(left**share))
            left /= sides[-1]
        sides.append(self.side(left))
        rng.shuffle(sides)
        return sides

    def dense(self, shape, dtype):
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=self.device)
        return torch.randint(100 if dtype == torch.uint8 else 1 << 14, shape, dtype=dtype, device=self.device)

    def array(self, shape, dtype, layout=None):
        """Row-major, or a view with its axes in another order, or a part of a larger array."""
        rng, rank = self.rng, len(shape)
        layout = layout or self.one_of({"dense": 12, "permuted": 4, "sliced": 3, "stepped": 1})
        if layout == "permuted" and rank > 1:
            order = list(range(rank))
            while order == sorted(order):
                rng.shuffle(order)
            return self.dense([shape[axis] for axis in order], dtype).permute([order.index(k) for k in range(rank)])
        axis, step = rng.randrange(rank), rng.randint(2, 3) if layout == "stepped" else 1
        margin = rng.randint(1, 8) if layout == "sliced" else 0
        whole = self.dense([*shape[:axis], shape[axis] * step + margin, *shape[axis + 1 :]], dtype)
        first = rng.randint(0, margin)
        return whole[(slice(None),) * axis + (slice(first, first + shape[axis] * step, step),)]

    def along_an_axis(self, dtypes, most_rank=4):
        """An array and one of its axes, which is the last at least half of the time."""
        x = self.array(self.shape(1, most_rank), self.one_of(dtypes))
        return x, self.rng.choice([x.dim() - 1, self.rng.randrange(x.dim())])

    def indices(self, length, shape):
        """From 1 and from 0."""
        from_zero = torch.randint(length, shape, device=self.device)
        return from_zero + 1, from_zero


def elementwise(draw):
    rng, shape, dtype = draw.rng, draw.shape(), draw.one_of(NUMBERS)
    forms = [("gpu.maximum(a, b)", torch.maximum), ("a:lt(b)", torch.lt)]
    if dtype != torch.uint8:  # whose sums PyTorch wraps
        forms += [("a + b", torch.add), ("a * b", torch.mul)]
    if dtype.is_floating_point:
        forms += [("a:exp()", torch.exp), ("a:tanh()", torch.tanh)]
    body, peer = rng.choice(forms)
    tensors = [draw.array(shape, dtype)]
    if "b" in body:
        repeats = rng.random() < 0.7
        tensors.append(draw.array([1 if repeats and rng.random() < 0.5 else side for side in shape], dtype))
    return Case(body, tensors, peer)


def copy(draw):
    layout = draw.one_of({"permuted": 4, "sliced": 1, "stepped": 1})
    x = draw.array(draw.shape(2), draw.one_of(NUMBERS), layout)
    dtype = draw.one_of(FLOATS) if draw.rng.random() < 0.25 else x.dtype
    body = f"a:astype('{DTYPES[dtype].decode()}')"
    return Case(body, [x], lambda a: a.to(dtype, memory_format=torch.contiguous_format, copy=True))


def reduction(draw):
    name = draw.rng.choice(["sum", "sum", "mean", "max"])
    x = draw.array(draw.shape(), draw.one_of(FLOATS if name == "mean" else NUMBERS))
    axes = sorted(draw.rng.sample(range(x.dim()), draw.rng.randint(1, max(x.dim() - 1, 1))))
    peer = torch.amax if name == "max" else getattr(torch, name)
    return Case(f"a:{name}({lua_list(axes, 1)})", [x], lambda a: peer(a, axes, keepdim=True))


def argmax(draw):
    x, axis = draw.along_an_axis(NUMBERS)
    return Case(f"a:argmax({axis + 1})", [x], lambda a: a.argmax(axis), lambda a: a.argmax(axis, keepdim=True) + 1)


def scan(draw):
    x, axis = draw.along_an_axis(NUMBERS)
    dtype = torch.float32 if x.dtype in TOLERANCES else None
    return Case(f"a:cumsum({axis + 1})", [x], lambda a: a.cumsum(axis, dtype=dtype), lambda a: a.cumsum(axis))


def in_order(body, x, axis, peer):
    """The values, and the elements that the indices name, must both be the peer's."""
    checked = f"(function(v, i) return gpu.cat({{v, a:take_along(i, {axis + 1})}}) end)({body})"
    return Case(body, [x], peer, lambda a: torch.cat([peer(a).values] * 2), checked)


def sort(draw):
    draw.size //= 4
    x, axis = draw.along_an_axis(NUMBERS, 3)
    return in_order(f"a:sort({axis + 1})", x, axis, lambda a: a.sort(axis))


def topk(draw):
    draw.size //= 2
    x, axis = draw.along_an_axis(NUMBERS, 3)
    k = log_uniform(draw.rng, 1, min(max(x.shape[axis] // 2, 1), 4096))
    return in_order(f"a:topk({k}, {axis + 1})", x, axis, lambda a: a.topk(k, axis))


def take(draw):
    x, axis = draw.along_an_axis(NUMBERS)
    count = draw.side(x.shape[axis] * draw.rng.uniform(0.25, 1))
    if draw.rng.random() < 0.3:
        ours, theirs = draw.indices(x.shape[axis], [*x.shape[:axis], count, *x.shape[axis + 1 :]])
        return Case(f"a:take_along(b, {axis + 1})", [x, ours], lambda a, _: a.gather(axis, theirs))
    axis = draw.rng.choice([0, axis])
    ours, theirs = draw.indices(x.shape[axis], [draw.side(x.shape[axis] * draw.rng.uniform(0.25, 1))])
    return Case(f"a:take(b, {axis + 1})", [x, ours], lambda a, _: a.index_select(axis, theirs))


def cat(draw):
    draw.size //= 2
    x, axis = draw.along_an_axis(NUMBERS)
    sides = [draw.side(x.shape[axis] * draw.rng.uniform(0.2, 1)) for _ in range(draw.rng.randint(1, 2))]
    tensors = [x] + [draw.array([*x.shape[:axis], side, *x.shape[axis + 1 :]], x.dtype) for side in sides]
    body = f"gpu.cat({{{', '.join('abc'[: len(tensors)])}}}, {axis + 1})"
    return Case(body, tensors, lambda *parts: torch.cat(parts, axis))


def rows(draw):
    width, dtype = draw.side(log_uniform(draw.rng, 4, 1 << 17)), draw.one_of(FLOATS)
    x = draw.array([max(draw.size // width, 1), width], dtype, draw.one_of({"dense": 5, "sliced": 1}))
    name = draw.rng.choice(["softmax", "softmax", "layer_norm", "rms_norm"])
    if name == "softmax":
        return Case("gpu.softmax(a)", [x], lambda a: a.softmax(-1))
    weight, bias = draw.dense([width], dtype), draw.dense([width], dtype)
    if name == "rms_norm":
        return Case("gpu.rms_norm(a, b)", [x, weight], lambda a, b: F.rms_norm(a, [width], b, 1e-5))
    return Case("gpu.layer_norm(a, b, c)", [x, weight, bias], lambda a, b, c: F.layer_norm(a, [width], b, c))


def small_products(draw):
    rng, dtype = draw.rng, draw.one_of(FLOATS)
    m, n, k = (log_uniform(rng, 2, 32) for _ in range(3))
    m, n, k = rng.choice([(m, m, m), (m, n, k), (m, n, k), (m, 1, k)])
    batch = draw.size // (2 * max(m * n, m * k, k * n))
    b = draw.dense([batch, k, n], dtype) if rng.random() < 0.7 else draw.dense([batch, n, k], dtype).mT
    return Case("gpu.matmul(a, b)", [draw.dense([batch, m, k], dtype), b], torch.matmul)


KINDS = {
    elementwise: 4,
    copy: 3,
    reduction: 4,
    argmax: 1,
    scan: 1,
    sort: 1,
    topk: 1,
    take: 2,
    cat: 1,
    rows: 2,
    small_products: 1,
}


def draw_case(rng, device, least, most):
    draw = Drawing(rng, device, log_uniform(rng, least, most))
    return draw.one_of(KINDS)(draw)


def describe(x):
    strides = "" if x.is_contiguous() else f" by {lua_list(x.stride())}"
    return f"{DTYPES[x.dtype].decode()}{lua_list(x.shape)}{strides}"


def check(contest, case):
    """Compares our result with PyTorch's in f64."""
    wide = [x.double() if x.is_floating_point() else x for x in case.tensors]
    want = (case.reference or case.peer)(*wide)
    tolerance = max(TOLERANCES.get(x.dtype, USUAL_TOLERANCE) for x in (want, case.tensors[0]))
    tolerance = tolerance if want.is_floating_point() else 0
    want = want.double()
    got = torch.full(want.shape, math.nan, dtype=want.dtype, device=want.device)
    body = f"local result <close> = {case.checked or case.body}; {'abcd'[len(wide)]}:copy(result)"
    contest.function_of(body, *case.tensors, got)()
    error = ((got - want).abs().max() / want.abs().max().clamp(min=1e-30)).item()
    if not error <= tolerance:
        raise ValueError(f"WRONG RESULT: the error is {error:.2g} of the greatest element, over {tolerance:g}")


def enter_if_right(contest, case, timed, other_peers):
    """Enters the Lua code `timed` beside PyTorch, or else notes what is wrong with the case. Returns its label."""
    label = f"{case.body} of {', '.join(map(describe, case.tensors))}"
    contest.announce(label)
    try:
        check(contest, case)
    except (RuntimeError, ValueError) as error:
        contest.note(f"{label}: {error}")
        return label
    contest.unchecked(OURS, contest.function_of(timed, *case.tensors))
    for name, peer in {"": case.peer, **other_peers}.items():
        contest.unchecked(f"PyTorch {name}".strip(), lambda peer=peer: peer(*case.tensors))
    return label


def enter_case(contest, rng, device, least, most):
    """Draws a case of from `least` to `most` elements, in which both sides make new arrays, and returns its label."""
    case = draw_case(rng, device, least, most)
    return enter_if_right(contest, case, f"for _, x in ipairs {{ {case.body} }} do x:free() end", {})
