"""Complex arithmetic, at sizes drawn from a seed."""

import itertools

import torch
from array_cases import Drawing, describe
from contest import OURS
from sweep import log_uniform, sweep

TOLERANCES = {torch.complex64: 1e-5, torch.complex128: 1e-13}  # of the greatest element

# Each is a Lua expression, PyTorch's, and whether b is one row, as a filter's spectrum is.
KINDS = [
    ("a * b", torch.mul, False),
    ("a * b", torch.mul, True),
    ("a / b", torch.div, False),
    ("a:abs()", lambda a, _: a.abs(), True),
    ("a:exp()", lambda a, _: a.exp(), True),
    ("a:sum(2)", lambda a, _: a.sum(1, keepdim=True), True),
    ("gpu.fuse(function() return a * b:conj() + a end)()", lambda a, b: torch.addcmul(a, a, b.conj()), False),
]
# Their counts have no common factor, so every pair comes.
TURNS = zip(itertools.cycle(KINDS), itertools.cycle([torch.complex64] * 3 + [torch.complex128]))


def enter_case(contest, draw):
    (body, peer, is_row), dtype = next(TURNS)
    columns = draw.side(log_uniform(draw.rng, 64, 1 << 14))
    a = torch.randn(max(draw.size // columns, 1), columns, dtype=dtype, device=draw.device)
    b = torch.randn_like(a[0] if is_row else a)
    label = f"{body} of {describe(a)}, {describe(b)}"
    contest.announce(label)
    want = peer(a.cdouble(), b.cdouble())
    got = torch.full_like(want, torch.nan)
    contest.function_of(f"local result <close> = {body}; c:copy(result)", a, b, got)()
    error = ((got - want).abs().max() / want.abs().max()).item()
    if not error <= TOLERANCES[dtype]:
        contest.note(f"{label}: WRONG RESULT: the error is {error:.2g} of the greatest element")
        return label
    contest.unchecked(OURS, contest.function_of(f"local _ <close> = {body}", a, b))
    contest.unchecked("PyTorch", lambda: peer(a, b))
    return label


@sweep("sweep-complex", cases=28, mean=1.0, worst=0.7, ceiling=3)
def arithmetic(contest, rng):
    return enter_case(contest, Drawing(rng, "cuda", log_uniform(rng, 1 << 21, 1 << 25)))
