"""Checks and times the contenders of one row.

A contender is a function that queues the work. It writes the row's output, or returns a tensor of its own.
"""

import functools
import math
import random
import statistics
import sys
import time

import torch
from binding import State
from config import Config
from table import Line, figure

OURS = "gputile"
FLUSH_BYTES = 256 << 20
TIMING_SECONDS = 0.4  # for a row, within ROUNDS
ROUNDS = range(15, 101)
LAUNCHES = 500  # in a batch that is timed on the host: few enough for the driver's queue to hold


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def worst_row_error(result, reference):
    """The greatest |result - reference| / |reference| of any row, or of any 1024 elements of a vector."""
    width = reference.shape[-1] if reference.dim() > 1 else math.gcd(reference.numel(), 1024)
    result, reference = result.reshape(-1, width), reference.reshape(-1, width)
    return ((result.to(reference.dtype) - reference).norm(dim=1) / reference.norm(dim=1)).max().item()


def host_seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def best_alternating(runs, rounds, prepare=lambda name: None):
    """The least host seconds of each run, when they take turns."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            prepare(name)
            times[name].append(host_seconds(run))
    return {name: min(values) for name, values in times.items()}


def convolved(image, weights):
    """In f64, over the first two axes, with zeros beyond them."""
    (height, width, *_), reach = image.shape, len(weights) // 2
    padded = torch.nn.functional.pad(image.double(), [0, 0] * (image.dim() - 2) + [reach] * 4)
    total = torch.zeros_like(image, dtype=torch.float64)
    for y, values in enumerate(weights.tolist()):
        for x, weight in enumerate(values):
            total.add_(padded[y : y + height, x : x + width], alpha=weight)
    return total


def time_interleaved(runs, seconds=TIMING_SECONDS):
    """The median device seconds of each run. Every round takes them in a new order, each after a flush of L2."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    head_start = 1 << 20  # in device cycles

    def queue_round():
        """Repeats until every run was queued whole before the device came to it, so that no host time is counted."""
        nonlocal head_start
        while head_start < 1 << 29:
            torch.cuda._sleep(head_start)
            spans, late = {}, False
            for name in random.sample(list(runs), len(runs)):
                start, end = spans[name] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
                flush.zero_()
                start.record()
                runs[name]()
                end.record()
                late |= start.query()
            if not late:
                head_start = max(head_start // 2, 1 << 20)
                return spans
            head_start *= 4
        raise RuntimeError("the host cannot keep ahead of the device: a contender waits for it")

    def medians(count):
        rounds = [queue_round() for _ in range(count)]
        torch.cuda.synchronize()
        return {name: statistics.median(r[name][0].elapsed_time(r[name][1]) for r in rounds) / 1e3 for name in runs}

    affordable = int(seconds / sum(medians(3).values()))
    return medians(min(max(affordable, ROUNDS[0]), ROUNDS[-1]))


class Contest:
    def __init__(self, row, options, announce):
        self.row, self.options, self.announce = row, options, announce
        self.runs, self.failures = {}, []

    @functools.cached_property
    def lua(self):
        return State(on_gpu=self.row.group != "cpu")

    def close(self):
        if "lua" in vars(self):
            self.lua.close()

    def start_case(self):
        """Drops the contenders and their tensors, and keeps the kernels that Lua has compiled."""
        self.runs = {}
        self.lua.forget()

    def note(self, text):
        print(f"  {self.row.name}: {text}", file=sys.stderr, flush=True)

    def wants(self, side):
        return side.lower() not in self.options.without

    def configs(self, side, default):
        """The last list on the command line that names this side and row, or else the row's own."""
        given = [texts for who, rows, texts in self.options.configs if who == side.lower() and self.row.matches(rows)]
        return [Config(text) for text in (given[-1] if given else default.split())]

    def expect(self, out, reference, tolerance, reset=None):
        """`reset` prepares `out` for a checked run; by default it fills it with NaN."""
        self.out, self.reference, self.tolerance = out, reference, tolerance
        self.reset = reset or (lambda: out.fill_(math.nan))

    def check(self, run):
        self.reset()
        result = run()
        error = worst_row_error(result if isinstance(result, torch.Tensor) else self.out, self.reference)
        if not error <= self.tolerance:
            raise ValueError(f"WRONG RESULT: the worst row's error is {error:.2g}, over {self.tolerance:g}")

    def enter(self, side, config, prepare):
        """Admits the contender that `prepare` returns, if it runs and is right three times over."""
        if not self.wants(side):
            return
        label = f"{side} {config}".strip()
        self.announce(label)
        try:
            run = prepare()
            for _ in range(3):
                self.check(run)
            self.runs[side, config] = run
        except Exception as error:
            self.note(f"{label}: {str(error)[:600]}")
            if side == OURS:
                self.failures.append(f"{label}: {error}")
            torch.cuda.synchronize()  # raises if the context is lost, which ends the row

    def peer(self, side, run, config=""):
        self.enter(side, config, lambda: run)

    def unchecked(self, side, run, config=""):
        """Admits a contender that has a different result to give."""
        if self.wants(side):
            run()
            self.runs[side, config] = run

    def function_of(self, body, *tensors):
        """Returns a function that runs Lua statements, in which the tensors are a, b, c and d."""
        lua = self.lua
        name, given = lua.hold(None), ", ".join(map(lua.expression, tensors))
        lua.run(f"local gpu, a, b, c, d = require 'gpu', {given}; function {name}() {body} end")

        def run():
            lua.run(f"{name}()")

        run.repeat = lambda count: lua.run(f"for _ = 1, {count} do {name}() end")
        return run

    def tuned(self, side, configs, prepare, *args):
        for config in self.configs(side, configs):
            self.enter(side, config.text, functools.partial(prepare, config, *args))

    def ours(self, job, configs, *args):
        self.tuned(OURS, configs, lambda *given: self.lua.job(job, *given), *args)

    def library(self, job, *args):
        """Enters a function of our library, which chooses its own tiles."""
        self.enter(OURS, "auto", lambda: self.lua.job(job, Config("auto"), *args))

    def cutile(self, kernel, *args):
        """Enters cuTile, if it is installed."""
        try:
            import cutile_kernels
        except ImportError:
            return
        self.tuned("cuTile", cutile_kernels.CONFIGS[kernel], getattr(cutile_kernels, kernel), *args)

    def rates(self, work, unit, goal):
        self.announce("timing")
        rates = {key: work / seconds for key, seconds in time_interleaved(self.runs).items()} if self.runs else {}
        line = Line(self.row.name, unit=unit, goal=goal, failures=self.failures)
        for (side, config), rate in rates.items():
            line.tried[f"{side} {config}".strip()] = rate
            if side != OURS:
                line.peers[side] = max(rate, line.peers.get(side, 0))
            elif rate > (line.value or 0):
                line.value, line.config = rate, config
        if self.options.verbose:
            self.note(", ".join(f"{k} {figure(v)} ({figure(work / v * 1e6)} us)" for k, v in line.tried.items()))
        return [line]

    def bandwidth(self, size, goal):
        return self.rates(size / 1e9, "GB/s", goal)

    def throughput(self, operations, goal):
        return self.rates(operations / 1e12, "TFLOP/s", goal)
