"""Operations on whole arrays and the kernel library, called as a script would call them."""

import functools
import operator

import torch
import torch.nn.functional as F
from contest import LAUNCHES, OURS, best_alternating, convolved, randn
from table import Line, at_least, at_most, row

LENGTH = 1 << 27
SIDE = 8192
ROW_ELEMENTS = 16384 * 4096
COPY = "a plain copy"
F32 = torch.float32

TEN_OPERATIONS = "gpu.map(function(x) return ((x * x + 1):sqrt() - x):abs() * (x:maximum(0) + 2) / 3 + x end, a, {out = b})"


def ours(contest, body, *tensors):
    contest.enter(OURS, "auto", lambda: contest.function_of(body, *tensors))


@row("array-add", "arrays")
def add(contest):
    a, b, c = (randn(LENGTH, dtype=F32) for _ in range(3))
    contest.expect(c, a.double() + b.double(), 1e-6)
    contest.check(contest.function_of("c:copy(a + b)", a, b, c))
    contest.unchecked(OURS, contest.function_of("(a + b):free()", a, b))
    contest.peer("PyTorch", lambda: a + b)
    return contest.bandwidth(12 * LENGTH, at_least(0.97, "PyTorch"))


@row("array-sum-rows", "arrays", (SIDE, SIDE), 2)
@row("array-sum-columns", "arrays", (SIDE, SIDE), 1)
@row("array-sum-all", "arrays", (LENGTH,), 1)
def sums(contest, shape, axis):
    x = randn(*shape, dtype=F32) + 0.01
    reference = x.double().sum(axis - 1).reshape(-1)
    out = x.new_empty(reference.shape)
    contest.expect(out, reference, 1e-5)
    ours(contest, f"a:sum({axis}, {{keep = {'true' if len(shape) == 1 else 'false'}, out = b}})", x, out)
    contest.peer("PyTorch", lambda: x.sum(axis - 1))
    return contest.bandwidth(4 * x.numel(), at_least(0.97, "PyTorch"))


@row("array-randn", "arrays")
def normal(contest):
    x = randn(LENGTH, dtype=F32).zero_()
    contest.function_of("a:copy(gpu.randn(#a))", x)()
    moments = torch.stack([x.double().pow(n).mean() for n in (1, 2, 4)]).cpu()
    if not torch.allclose(moments, torch.tensor([0, 1, 3.0]).double(), atol=5e-3):
        raise ValueError(f"WRONG RESULT: the moments are {moments.tolist()}")
    contest.unchecked(OURS, contest.function_of("gpu.randn(#a):free()", x))
    contest.unchecked("PyTorch", lambda: torch.randn(LENGTH, device="cuda"))
    return contest.bandwidth(4 * LENGTH, at_least(0.97, "PyTorch"))


@row("array-histogram", "arrays")
def histogram(contest):
    x, out = randn(LENGTH, dtype=F32), randn(256, dtype=F32)
    contest.expect(out, torch.histc(x.double(), 256, -4, 4), 1e-5)
    ours(contest, "gpu.histogram(a, 256, -4, 4, {out = b})", x, out)
    contest.peer("PyTorch", lambda: torch.histc(x, 256, -4, 4))
    return contest.bandwidth(4 * LENGTH, at_least(0.97, "PyTorch"))


ROW_FUNCTIONS = {
    "softmax": ("gpu.softmax(a, {out = b})", lambda x, weight, bias: x.softmax(1)),
    "layer_norm": ("gpu.layer_norm(a, c, d, {out = b})", lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)),
    "rms_norm": ("gpu.rms_norm(a, c, {out = b})", lambda x, weight, bias: F.rms_norm(x, weight.shape, weight, 1e-5)),
}


def over_rows(contest, name, width):
    body, peer = ROW_FUNCTIONS[name]
    x, y = (randn(ROW_ELEMENTS // width, width) for _ in range(2))
    weight, bias = randn(width), randn(width)
    contest.expect(y, peer(x.double(), weight.double(), bias.double()), 5e-3)
    ours(contest, body, x, y, weight, bias)
    contest.peer("PyTorch", lambda: peer(x, weight, bias))
    if width == 4096:
        contest.unchecked(COPY, lambda: y.copy_(x))
    [line] = contest.bandwidth(4 * x.numel(), at_least(1.0, "PyTorch"))
    copy = line.peers.pop(COPY, None)
    against_copy = Line(f"{line.name}-copy", line.value, line.unit, at_least(0.9, COPY), {COPY: copy}, line.config)
    return [line, against_copy] if copy else [line]


for function in ROW_FUNCTIONS:
    for row_width in 768, 4096, 50257:
        row(f"array-{function}-{row_width}", "arrays", function, row_width)(over_rows)


@row("array-cumsum", "arrays")
def cumsum(contest):
    x, y = randn(LENGTH, dtype=F32) + 1, randn(LENGTH, dtype=F32)
    contest.expect(y, x.double().cumsum(0), 1e-4)
    ours(contest, "a:cumsum(1, {out = b})", x, y)
    contest.peer("PyTorch", lambda: torch.cumsum(x, 0, out=y))
    return contest.bandwidth(8 * LENGTH, at_least(1.0, "PyTorch"))


@row("array-transpose", "arrays")
def transpose(contest):
    x, y = (randn(SIDE, SIDE, dtype=F32) for _ in range(2))
    contest.expect(y, x.t().double(), 0)
    contest.check(contest.function_of("b:copy(a:transpose():clone())", x, y))
    contest.unchecked(OURS, contest.function_of("a:transpose():clone():free()", x))
    contest.peer("PyTorch", lambda: x.t().contiguous())
    contest.unchecked(COPY, lambda: y.copy_(x))
    return contest.bandwidth(8 * x.numel(), at_least(0.85, COPY))


@row("array-conv2d-7x7-u8", "arrays", 7, 3)
@row("array-conv2d-3x3-u8", "arrays", 3, 3)
@row("array-conv2d-7x7-f32", "arrays", 7, 1)
@row("array-conv2d-3x3-f32", "arrays", 3, 1)
def conv2d(contest, side, channels):
    """Grey in f32, or colour in u8. PyTorch has no convolution of u8, so it converts first."""
    n = SIDE if channels == 1 else SIDE // 2
    out, weights = randn(n, n, channels, dtype=F32), randn(side, side, dtype=F32)
    image = torch.randn_like(out) if channels == 1 else torch.randint_like(out, 256, dtype=torch.uint8)
    contest.expect(out.view(n, -1), convolved(image, weights).view(n, -1), 1e-5)
    ours(contest, "gpu.conv2d(a, b, {out = c})", image, weights, out)
    filters, planes = weights.expand(channels, 1, side, side).contiguous(), image.permute(2, 0, 1)[None]

    def with_pytorch(layout):
        floats = image.view(1, 1, n, n) if channels == 1 else planes.to(F32, memory_format=layout)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
            F.conv2d(floats, filters, padding=side // 2, groups=channels)

    for layout in torch.contiguous_format, torch.channels_last:
        contest.unchecked("PyTorch", functools.partial(with_pytorch, layout), str(layout))
    return contest.bandwidth((4 + image.element_size()) * out.numel(), at_least(2, "PyTorch"))


@row("array-map", "arrays")
def fused(contest):
    x, y = (randn(LENGTH, dtype=F32) for _ in range(2))
    wide = x.double()
    contest.expect(y, ((wide * wide + 1).sqrt() - wide).abs() * (wide.clamp(min=0) + 2) / 3 + wide, 1e-6)
    ours(contest, TEN_OPERATIONS, x, y)
    contest.unchecked(COPY, lambda: y.copy_(x))
    return contest.bandwidth(8 * LENGTH, at_least(0.95, COPY))


@row("array-sort", "arrays")
def sort(contest):
    x, y = (randn(1 << 24, dtype=F32) for _ in range(2))
    contest.expect(y, x.double().sort().values, 0)
    contest.check(contest.function_of("b:copy(a:take(select(2, a:sort(1))))", x, y))
    contest.check(contest.function_of("b:copy((a:sort(1)))", x, y))
    contest.unchecked(OURS, contest.function_of("local v <close>, i = a:sort(1); i:free()", x))
    contest.peer("PyTorch", lambda: x.sort().values)
    return contest.rates(x.numel() / 1e9, "G elements/s", at_least(0.5, "PyTorch"))


@row("array-host-matmul", "arrays", "gpu.matmul(a, b)", operator.matmul, None)
@row("array-host-add", "arrays", "a + b", operator.add, at_most(1, "PyTorch"))
def host_time(contest, expression, operation, goal):
    a, b, c = (randn(16, 16, dtype=F32) for _ in range(3))
    contest.expect(c, operation(a.double(), b.double()), 1e-5)
    contest.check(contest.function_of(f"c:copy({expression})", a, b, c))

    def with_pytorch():
        for _ in range(LAUNCHES):
            operation(a, b)

    in_lua = contest.function_of(f"for _ = 1, {LAUNCHES} do local _ = {expression} end", a, b)
    best = best_alternating({OURS: in_lua, "PyTorch": with_pytorch}, 25, lambda _: torch.cuda.synchronize())
    times = {name: seconds / LAUNCHES * 1e6 for name, seconds in best.items()}
    return [Line(contest.row.name, times.pop(OURS), "us", goal, times)]
