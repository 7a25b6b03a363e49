"""Attention in bf16 with a window, ragged lengths, a mask, a bias or pages, beside cuDNN and FlexAttention.

The peers get their masks ready made, and their keys end to end where ours lie in pages. FlexAttention compiles for
seconds at each shape, so a round of eight cases has three shapes, and one function describes all their masks.
"""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from contest import OURS, randn
from rows_attention import MOST_BYTES, MOST_OPERATIONS, MOST_SCORES, TOLERANCE, accepts
from sweep import log_uniform, sweep
from torch.nn.attention import SDPBackend, sdpa_kernel

BLOCK = 128  # of FlexAttention's masks
ROUND = (
    ("many", "window"),
    ("many", "ragged"),
    ("many", "mask"),
    ("many", "pages"),
    ("biased", "bias"),
    ("one", "ragged"),
    ("one", "pages"),
    ("one", "window"),
)


def draw_shape(rng, family):
    """Batch, heads, heads of k and v, queries, keys and width."""
    while True:
        width, shared = rng.choice([64, 128, 128]), log_uniform(rng, 2, 32)
        heads = shared * rng.choice([1, 4, 8])
        if family == "one":
            batch, queries, keys = log_uniform(rng, 4, 128), 1, log_uniform(rng, 1024, 16384, BLOCK)
        else:
            batch, keys = log_uniform(rng, 2, 32), log_uniform(rng, 512, 8192, 2 * BLOCK)
            queries = rng.choice([keys, keys, keys // 2])
        size = 4 * batch * width * (heads * queries + shared * keys)
        masked = max(batch * max(queries, BLOCK), heads * queries * (family == "biased")) * keys
        small = 4 * batch * heads * queries * keys * width <= MOST_OPERATIONS and size <= MOST_BYTES
        if 8 <= heads <= 64 and small and masked <= MOST_SCORES:
            return batch, heads, shared, queries, keys, width


def draw_options(rng, kind, q, keys):
    """Our options but for the arrays of scores, and the first and last key that each query sees, from 0."""
    batch, _, queries, _ = q.shape
    options, causal = {}, kind in ("window", "pages") and queries > 1
    counts = q.new_full((batch, 1), keys, dtype=torch.int32)
    if kind in ("ragged", "pages") or queries == 1:
        options["length"] = counts.random_(queries if causal else keys // 8, keys + 1)[:, 0]
    own = counts - queries + torch.arange(queries, dtype=torch.int32, device=q.device)
    first, last = torch.zeros_like(own), own if causal else (counts - 1).expand_as(own)
    if causal:
        options["causal"] = True
    if kind == "window":
        options["window"] = log_uniform(rng, 128, keys // 2)
        first = own - options["window"] + 1
    if kind == "mask":  # documents that are packed end to end, in each of which attention is causal
        starts = torch.rand(own.shape, device=q.device) < rng.randint(1, 8) / queries
        first, last = torch.where(starts, own, 0).cummax(1).values, own
    return options, first.contiguous(), last.contiguous()


def in_pages(rng, k, v):
    """Pools whose pages are in a random order, and the table of those."""
    size = rng.choice([16, 64, 128])
    order = torch.randperm(len(k) * k.shape[2] // size, device=k.device)
    pools = (x.transpose(1, 2).reshape(-1, size, *x.shape[1::2])[order].transpose(1, 2) for x in (k, v))
    return *pools, (order.argsort() + 1).int().view(len(k), -1)


def plain_attention(q, k, v, offsets):
    """In f32, an entry of the batch and a head of k at a time."""
    sharing, result = q.shape[1] // k.shape[1], torch.empty_like(q, dtype=torch.float32)
    offsets = offsets.expand(*q.shape[:3], -1)
    step = max(MOST_SCORES // (sharing * q.shape[2] * k.shape[2]), 1)
    for b, first in itertools.product(range(len(q)), range(0, k.shape[1], step)):
        shared, heads = slice(first, first + step), slice(first * sharing, (first + step) * sharing)
        keys, values = k[b, shared].float(), v[b, shared].float()
        scores = q[b, heads].float().reshape(len(keys), -1, q.shape[3]) @ keys.mT * q.shape[3] ** -0.5
        weights = (scores.view_as(offsets[b, heads]) + offsets[b, heads]).softmax(-1)
        result[b, heads] = (weights.reshape(scores.shape) @ values).view(-1, *q.shape[2:])
    return result


def by_cudnn(q, k, v, offsets):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, offsets, enable_gqa=q.shape[1] != k.shape[1])


@functools.cache
def compiled_flex():
    from torch.nn.attention.flex_attention import flex_attention

    torch._inductor.config.compile_threads = 1  # its workers take longer to start than one kernel does to compile
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def by_flex(q, k, v, first, last, bias):
    from torch.nn.attention.flex_attention import create_block_mask

    one_query = q.shape[2] == 1

    def sees(b, h, query, key):
        query = 0 if one_query else query  # its kernel for decoding pads the queries
        return (first[b, query] <= key) & (key <= last[b, query])

    def biased(score, b, h, query, key):
        return score + bias[h, query, key]

    if bias is None:
        given = {"block_mask": create_block_mask(sees, len(q), None, q.shape[2], k.shape[2], device=q.device)}
    else:
        given = {"score_mod": biased}
    return functools.partial(compiled_flex(), q, k, v, enable_gqa=q.shape[1] != k.shape[1], **given)


def by_ours(contest, q, k, v, options):
    fields = ", ".join(f"{name} = {contest.lua.expression(value)}" for name, value in options.items())
    return contest.function_of(f"gpu.attention(a, b, c, {{ {fields} }})", q, k, v)


@sweep("sweep-attention-options", 32, 1.0, 0.8)
def sweep_options(contest, rng):
    place = next(vars(contest).setdefault("places", itertools.cycle(range(len(ROUND)))))
    if place == 0:
        contest.shapes = {family: draw_shape(rng, family) for family in ("many", "biased", "one")}
    family, kind = ROUND[place]
    batch, heads, shared, queries, keys, width = contest.shapes[family]
    q, out = (randn(batch, heads, queries, width) for _ in range(2))
    k, v = (randn(batch, shared, keys, width) for _ in range(2))
    options, first, last = draw_options(rng, kind, q, keys)
    note, pools, bias = f" {options['window']}" if kind == "window" else "", (k, v), None
    if kind == "bias":
        bias = options["bias"] = randn(heads, queries, keys)
        offsets = bias[None]
    else:
        places, rows = torch.arange(keys, device=q.device), slice(1 if kind == "ragged" else None)
        visible = (first[:, None, rows, None] <= places) & (places <= last[:, None, rows, None])
        offsets = torch.zeros_like(visible, dtype=q.dtype).masked_fill_(~visible, -math.inf)
    if kind == "mask":
        options["mask"] = visible
    if kind == "pages":
        *pools, options["pages"] = in_pages(rng, k, v)
        note = f" of {pools[0].shape[2]}"

    contest.expect(out, plain_attention(q, k, v, offsets), TOLERANCE)
    contest.enter(OURS, "auto", lambda: by_ours(contest, q, *pools, options | {"out": out}))
    cudnn = functools.partial(by_cudnn, q, k, v, offsets)
    if contest.wants("cuDNN") and accepts(cudnn):
        contest.peer("cuDNN", cudnn)
    contest.enter("FlexAttention", "", lambda: by_flex(q, k, v, first, last, bias))
    return f"{batch} x {heads}/{shared} x {queries}/{keys} x {width}, {kind}{note}"
