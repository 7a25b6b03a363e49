"""A CSR matrix of f32 times a vector, beside cuSPARSE, with 32-bit indices."""

import torch
import torch.nn.functional as F
from contest import OURS, randn
from sweep import log_uniform, sweep

FEWEST, MOST = 1 << 18, 1 << 26  # values
TOLERANCE = 1e-4  # cuSPARSE may add up a row of millions in one f32


def draw_lengths(rng, kind, like, mean):
    if kind == "even":
        return torch.empty_like(like, dtype=torch.int64).random_(mean - mean // 2, mean + mean // 2 + 1)
    if kind == "power law":  # as in a graph: many rows are empty, and a few hold much of the whole
        weights = torch.rand_like(like).clamp(min=1 / len(like)) ** -rng.uniform(0.6, 1.2)
        return (weights * (mean / weights.mean()) + torch.rand_like(like)).long().clamp(max=len(like))
    lengths = torch.full_like(like, max(mean // 2, 1), dtype=torch.int64)
    lengths[rng.sample(range(len(like)), max(mean // 2, 1))] = len(like)  # half the values lie in full rows
    return lengths


@sweep("sweep-csr", 40, 1.0, 0.7)
def sweep_csr(contest, rng):
    kind, banded = rng.choice(["even", "even", "power law", "power law", "full rows"]), rng.random() < 0.5
    count = log_uniform(rng, FEWEST, MOST)
    mean = log_uniform(rng, 3, min(300, int(count**0.5) // 4))
    n = max(count // mean // 1024, 1) * 1024
    x, y = (randn(n, dtype=torch.float32) for _ in range(2))
    lengths = draw_lengths(rng, kind, x, mean)
    offsets, rows = F.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)

    # A row's columns rise through a band about the diagonal, or through all that there are, with one in each gap.
    gaps = (n // lengths.clamp(min=1)).clamp(max=rng.choice([1, 4, 16]) if banded else n)
    firsts = (torch.arange(n, device=x.device) - lengths * gaps // 2).clamp(min=0).minimum(n - lengths * gaps)
    places = torch.arange(len(rows), device=x.device) - offsets[rows]
    columns = firsts[rows] + places * gaps[rows] + torch.randint_like(rows, 1 << 30) % gaps[rows]
    values = randn(len(rows), dtype=torch.float32)
    # As differences of running sums, since atomic additions to a full row would take long.
    running = F.pad((values.double() * x[columns]).cumsum(0), (1, 0))
    contest.expect(y, running[offsets].diff(), TOLERANCE)
    offsets, columns = offsets.int(), columns.int()

    def ours():
        lua = contest.lua
        name, given = lua.hold(None), ", ".join(map(lua.expression, (offsets + 1, columns + 1, values)))
        lua.run(f"{name} = require('gpu').csr({given}, {{ {n}, {n} }})")
        return contest.function_of(f"gpu.matmul({name}, a, {{ out = b }})", x, y)

    contest.enter(OURS, "auto", ours)
    matrix = torch.sparse_csr_tensor(offsets, columns, values, (n, n), check_invariants=False)
    contest.peer("cuSPARSE", lambda: torch.mv(matrix, x))
    return f"{n} rows, {len(values)} values, {kind}{', banded' * banded}"
