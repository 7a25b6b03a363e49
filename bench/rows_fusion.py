"""Plain array programs under gpu.fuse, beside torch.compile on a GPU and beside eager PyTorch on the CPU."""

import math
import multiprocessing
import multiprocessing.connection
import os
import random
import statistics
import subprocess
import tempfile
from contextlib import closing
from unittest.mock import patch

import torch
from binding import BENCH, BUILD, State
from contest import OURS, best_alternating, host_seconds, time_interleaved
from fusion_programs import PROGRAMS, Maker, adam, chain
from rows_cpu import time_in_turn
from sweep import SECONDS_A_CASE
from table import Line, at_least, at_most, figure, row

COMPILED = "torch.compile"
LOAD = f"dofile [==[{BENCH / 'fusion.lua'}]==]"
TRIVIAL = "local gpu = require 'gpu'; gpu.fuse(function(x) return x + 1 end)(gpu.ones(128))"
FIRST_CALLS = 3
PARAMETERS_A_CALL = 20  # two of adam's layers


def mapped(function, value):
    """Applies a function to each tensor in nested lists."""
    if isinstance(value, (list, tuple)):
        return [mapped(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors(value):
    found = []
    mapped(found.append, value)
    return found


def from_one(x):
    """Lua's indices count from 1."""
    return x + 1 if x.dtype == torch.int64 else x


def bind(lua, name, arguments):
    """Returns a function that runs a program fused, and copies its results into the tensors that it is given."""

    def text(value):
        return "{" + ", ".join(map(text, value)) + "}" if isinstance(value, (list, tuple)) else lua.expression(value)

    run = lua.hold(None)
    lua.run(f"{run} = ({LOAD}).bind('{name}', table.unpack {text(arguments)})")
    return lambda *copies: lua.run(f"{run}({', '.join(map(lua.expression, copies))})")


def compiled(function):
    """Adam is compiled for a part of its parameters, and called on each part in turn.

    All at once they compile for longer than all the other programs together, and no one kernel takes so many arrays.
    """
    whole = torch.compile(function, dynamic=False, fullgraph=True)

    def in_parts(*arguments):
        *lists, rate = arguments
        for first in range(0, len(lists[0]), PARAMETERS_A_CALL):
            whole(*(items[first : first + PARAMETERS_A_CALL] for items in lists), rate)

    return in_parts if function is adam else whole


def compare(side, results, references, tolerance):
    for got, want in zip(results, references, strict=True):
        error = ((got.double() - want).abs().max() / want.abs().max()).item()
        if not error <= tolerance:
            raise ValueError(f"WRONG RESULT from {side}: the error is {error:.2g} of the greatest element")


class Case:
    """A program at one size. Each side has its own copy of the inputs, since some programs write to them."""

    def __init__(self, name, size, device):
        self.name, self.program = name, PROGRAMS[name]
        if device == "cpu":
            size = [size[0] // self.program.cpu_divisor, *size[1:]]
        self.label = f"{name} {'x'.join(map(str, size))}"
        torch.manual_seed(1)
        self.inputs = self.program.inputs(Maker(device), *size)
        wide = mapped(lambda x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True), self.inputs)
        self.results = tensors(self.program.function(*wide))
        self.written = tensors(wide)

    def our_inputs(self):
        return mapped(lambda x: from_one(x).clone(), self.inputs)

    def contenders(self, lua, peer, function):
        """Runs each side once, checks its results and its inputs, and returns a function for each."""
        ours, copies = self.our_inputs(), [torch.full_like(x, math.nan, dtype=torch.float64) for x in self.results]
        run = bind(lua, self.name, ours)
        run(*copies)
        compare(OURS, tensors([copies, ours]), map(from_one, self.results + self.written), self.program.tolerance)
        inputs = mapped(torch.clone, self.inputs)
        compare(peer, tensors([function(*inputs), inputs]), self.results + self.written, self.program.tolerance)
        return {OURS: run, peer: lambda: function(*inputs)}


def all_cases(contest):
    """The slowest to compile come first, so that the others compile beside them."""
    names = sorted(PROGRAMS, key=lambda name: name != "adam")
    return [(name, size) for name in names if contest.wants(name) for size in PROGRAMS[name].sizes]


def summary(contest, peer, times, mean, worst=None):
    """`times` has the seconds of both sides for each label."""
    ratios = sorted((seconds[peer] / seconds[OURS], label) for label, seconds in times.items())
    if contest.options.verbose:
        for ratio, label in ratios:
            sides = ", ".join(f"{side} {figure(seconds * 1e6)} us" for side, seconds in times[label].items())
            contest.note(f"{ratio:.2f} {label}: {sides}")
    name, unit = contest.row.name, f"x {peer}"
    if contest.failures:
        return [Line(name, failures=contest.failures)]
    average = statistics.geometric_mean(ratio for ratio, _ in ratios)
    by_case = {label: ratio for ratio, label in ratios}
    return [
        Line(f"{name}, mean", average, unit, mean, config=f"{len(ratios)} cases", tried=by_case),
        Line(f"{name}, worst", ratios[0][0], unit, worst, config=ratios[0][1]),
    ]


def fail(contest, text):
    contest.note(text[:600])
    contest.failures.append(text)


def serve(pipe):
    """Compiles and checks each case that it is sent until it is sent None, and then times them all."""
    torch.set_num_threads(1)
    lua, prepared, failures, times = State(), {}, [], {}
    pipe.send(None)
    while task := pipe.recv():
        try:
            case = Case(*task, "cuda")
            prepared[case.label] = case.contenders(lua, COMPILED, compiled(case.program.function))
        except Exception as error:
            failures.append(f"{task[0]} {task[1]}: {error}")
        lua.run("collectgarbage()")
        torch.cuda.empty_cache()
        pipe.send(None)
    for label, runs in prepared.items():
        try:
            times[label] = time_interleaved(runs, SECONDS_A_CASE)
        except RuntimeError as error:
            failures.append(f"{label}: {error}")
    pipe.send((times, failures))
    pipe.poll(None)  # until it closes: ending now would disturb the next one's timing


@row("fusion-speed", "fusion", environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
def speed(contest):
    """torch.compile takes seconds over each case, so a process on each core compiles some. They then time in turn."""
    context, pending, workers, times = multiprocessing.get_context("spawn"), all_cases(contest), {}, {}
    try:
        for _ in range(min(len(os.sched_getaffinity(0)), len(pending), 16)):
            pipe, workers_end = context.Pipe()
            workers[pipe] = context.Process(target=serve, args=(workers_end,))
            workers[pipe].start()
            workers_end.close()
        busy = dict.fromkeys(workers, "a process")
        while busy:
            contest.announce(f"preparing {', '.join(busy.values())}")
            for pipe in multiprocessing.connection.wait(busy):
                pipe.recv()
                del busy[pipe]
                if pending:
                    busy[pipe] = pending[0][0]
                    pipe.send(pending.pop(0))
        for pipe in workers:
            contest.announce("timing")
            pipe.send(None)
            measured, failures = pipe.recv()
            times |= measured
            for text in failures:
                fail(contest, text)
    finally:
        for pipe in workers:
            pipe.close()
        for worker in workers.values():
            worker.join(5)
            worker.kill()
    return summary(contest, COMPILED, times, at_least(1), at_least(0.8))


def first_call(run):
    torch.cuda.synchronize()
    return host_seconds(lambda: (run(), torch.cuda.synchronize()))


@row("fusion-first-call", "fusion")
def first_calls(contest):
    """Each side has empty caches, and a trivial program has started its compiler up."""
    from torch._inductor.utils import fresh_cache

    names = list(PROGRAMS)
    random.Random(contest.options.seed).shuffle(names)
    trivial, times, start_ups = torch.ones(128, device="cuda"), {}, []
    contest.announce("a trivial program")
    with fresh_cache():
        their_start = first_call(lambda: compiled(lambda x: x + 1)(trivial))
    for name in names[: contest.options.cases or FIRST_CALLS]:
        case = Case(name, PROGRAMS[name].sizes[0], "cuda")
        contest.announce(case.label)
        with (
            tempfile.TemporaryDirectory() as cache,
            patch.dict(os.environ, GPUTILE_CACHE=cache),
            closing(State()) as lua,
        ):
            start_ups.append(first_call(lambda: lua.run(TRIVIAL)))
            ours = first_call(bind(lua, name, case.our_inputs()))
        with fresh_cache():
            theirs = first_call(lambda: compiled(case.program.function)(*case.inputs))  # noqa: B023
        times[case.label] = {OURS: ours, COMPILED: theirs}
    peers = {COMPILED: their_start * 1e3}
    start = Line(f"{contest.row.name}, trivial", start_ups[0] * 1e3, "ms", at_most(0.5, COMPILED), peers, "x + 1")
    return [*summary(contest, COMPILED, times, at_least(2), at_least(2)), start]


@row("fusion-host", "fusion")
def host(contest):
    """The arrays are so small that the device keeps up, and the calls so few that its queue holds them."""
    operations, calls, lua = 100, 4, contest.lua
    x, weight = torch.randn(16, 64, device="cuda"), torch.randn(64, device="cuda")
    run, result = bind(lua, "chain", [x, weight, operations]), torch.full_like(x, math.nan)
    run(result)
    compare(OURS, [result], [chain(x.double(), weight.double(), operations)], 1e-4)
    runs = {OURS: run, "PyTorch": lambda: chain(x, weight, operations)}
    batches = {side: lambda run=run: [run() for _ in range(calls)] for side, run in runs.items()}
    best = best_alternating(batches, 25, lambda _: torch.cuda.synchronize())
    times = {side: seconds / (calls * operations) * 1e6 for side, seconds in best.items()}
    return [Line(contest.row.name, times.pop(OURS), "us", at_most(1.5), times, f"for each of {operations} operations")]


@row("fusion-planning", "fusion")
def planning(contest):
    """The first call in a process whose kernels are all in the disk cache."""

    def costs(operations):
        contest.announce(f"{operations} operations")
        command = [BUILD / "gputile", "-e", f"({LOAD}).print_planning({operations})"]
        for _ in range(2):
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise RuntimeError(done.stderr)
        seconds, size = map(float, done.stdout.split())
        return seconds * 1e3, max(size / 1e6, 1)  # less may be found in what the allocator already holds

    lines = []
    for what, unit, short, long in zip(["time", "memory"], ["ms", "MB"], costs(1000), costs(10_000)):
        detail = f"{figure(short)} {unit} for 1,000 operations, {figure(long)} {unit} for 10,000"
        lines.append(Line(f"{contest.row.name}, {what}", long / short, "x", at_most(12), config=detail))
    return lines


@row("cpu-fusion", "cpu")
def on_cpu(contest):
    times = {}
    for task in all_cases(contest):
        contest.start_case()
        contest.announce(task[0])
        case = Case(*task, "cpu")
        try:
            times[case.label] = time_in_turn(case.contenders(contest.lua, "PyTorch", case.program.function))
        except (RuntimeError, ValueError) as error:
            fail(contest, f"{case.label}: {error}")
    return summary(contest, "PyTorch", times, at_least(2))
