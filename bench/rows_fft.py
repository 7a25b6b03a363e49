"""gpu.fft on complex64 and float32 beside cuFFT, through torch.fft, at sizes drawn from a seed."""

import itertools

import torch
from contest import OURS, randn
from sweep import log_uniform, sweep

TOLERANCE = 1e-5  # against cuFFT's own result, since its plans for f64 would take longer than all the timing
SIZES = 1 << 22, 1 << 25  # of a whole array, in elements
AXES, SMALL_FACTORS = itertools.cycle([1, 2]), itertools.cycle([True, False])  # so that a few cases cover both


def power_of_two(rng, low, high):
    return 1 << rng.randint(low.bit_length() - 1, high.bit_length() - 1)


def smooth(rng, low, high):
    """The first length from a drawn one on that has no prime factor over 7, and is no power of two."""
    return next(n for n in itertools.count(log_uniform(rng, low, high)) if 210**32 % n == 0 and n & (n - 1))


def batch_of(rng, sides):
    return [max(log_uniform(rng, *SIZES) // torch.Size(sides).numel(), 1), *sides]


def enter(contest, body, peer, out, *inputs):
    """The Lua statements write their last array."""
    contest.expect(out, peer().reshape(len(out), -1), TOLERANCE)

    def prepare():
        # Compiling takes most of a row's time, so all the kernels of a case do that at once.
        contest.function_of(f"require('gpu.core').compiled_together(function() {body} end)", *inputs, out)()
        return contest.function_of(body, *inputs, out)

    contest.enter(OURS, "", prepare)
    contest.peer("cuFFT", peer)


def enter_transform(contest, rng, sides):
    shape, name = batch_of(rng, sides), "fftn" if len(sides) > 1 else "fft"
    x, out = (randn(*shape, 2, dtype=torch.float32) for _ in range(2))
    z, dims = torch.view_as_complex(x), list(range(1, len(shape)))
    axes = "axes = {2, 3}, " if len(sides) > 1 else ""
    body = f"gpu.fft.{name}(a:bitcast 'c64', {{{axes}out = b:bitcast 'c64'}})"
    enter(contest, body, lambda: torch.view_as_real(torch.fft.fftn(z, dim=dims)), out, x)
    return f"{shape[0]} of {' x '.join(map(str, sides))}"


@sweep("fft-powers", cases=24, mean=0.85, worst=0.6, group="fft")
def powers(contest, rng):
    if next(AXES) == 1:
        return enter_transform(contest, rng, [power_of_two(rng, 16, 1 << 22)])
    return enter_transform(contest, rng, [power_of_two(rng, 64, 4096) for _ in range(2)])


@sweep("fft-others", cases=24, mean=0.5, worst=0.3, group="fft")
def others(contest, rng):
    n = smooth(rng, 10, 10**6) if next(SMALL_FACTORS) else log_uniform(rng, 10, 10**6)
    return enter_transform(contest, rng, [n if n & (n - 1) else n + 1])


@sweep("fft-filter", cases=16, mean=1.0, worst=1.0, group="fft")
def filter_by_spectrum(contest, rng):
    n = power_of_two(rng, 256, 1 << 20) if rng.random() < 0.7 else 2 * smooth(rng, 128, 1 << 19)
    shape = batch_of(rng, [n])
    x, out, gains = (randn(*sides, dtype=torch.float32) for sides in (shape, shape, [n // 2 + 1, 2]))
    gains[[0, -1], 1] = 0  # as in the spectrum of a real filter; cuFFT's result is otherwise not defined
    spectrum = torch.view_as_complex(gains)
    body = "gpu.fuse(function() gpu.fft.irfft(gpu.fft.rfft(a) * b:bitcast 'c64', {out = c}) end)()"
    enter(contest, body, lambda: torch.fft.irfft(torch.fft.rfft(x) * spectrum), out, x, gains)
    return f"{shape[0]} of {n}"
