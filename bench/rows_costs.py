"""What launching, compiling and starting cost the host."""

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import rows_attention
import rows_matmul
import torch
import triton_kernels
from binding import BENCH, BUILD, State
from config import Config
from contest import LAUNCHES, OURS, best_alternating, host_seconds, randn
from table import Line, at_most, figure, row

COSTS = BENCH / "costs"

BARE_ADD = """
extern "C" __global__ void add(const float *a, const float *b, float *c) {
  c[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}"""


def output(*command, **environment):
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}: {done.stderr}")
    return done.stdout


def build(source, folder, *flags):
    product = Path(folder) / source.stem
    output("cc", "-O2", "-o", product, source, *flags, "-ldl")
    return product


@row("launch", "costs")
def launch(contest):
    import cupy

    a, b, c = (randn(128, dtype=torch.float32) for _ in range(3))
    lua, kernel = contest.lua, cupy.RawKernel(BARE_ADD, "add")
    with tempfile.TemporaryDirectory() as folder:
        bare = ctypes.CDLL(str(build(COSTS / "bare_launch.c", folder, "-shared", "-fPIC"))).launch_often
    bare.argtypes = [ctypes.c_int] + [ctypes.c_void_p] * 6
    addresses = [ctypes.CDLL("libcuda.so.1").cuLaunchKernel, kernel.kernel.ptr, torch.cuda.current_stream().cuda_stream]
    addresses += [t.data_ptr() for t in (a, b, c)]
    lua.run(f"launch_often = dofile [==[{COSTS / 'launch.lua'}]==]")
    call = f"launch_often({LAUNCHES}, {', '.join(map(lua.expression, (a, b, c)))})"
    runs = {OURS: lambda: lua.run(call), "bare": lambda: bare(LAUNCHES, *addresses)}
    if contest.wants("Triton"):
        triton_add = triton_kernels.add(Config("1024w4"), a, b, c)
        runs["Triton"] = lambda: [triton_add() for _ in range(LAUNCHES)]
    contest.expect(c, a.double() + b.double(), 1e-6)
    for run in runs.values():
        contest.check(run)
    best = best_alternating(runs, 25, lambda _: torch.cuda.synchronize())
    times = {name: seconds / LAUNCHES * 1e6 for name, seconds in best.items()}
    return [Line("launch", times.pop(OURS), "us", at_most(1.15, "bare"), times)]


@row("own-compile-attention", "costs", "attention", 20)
@row("own-compile-add", "costs", "add", 2)
def own_compile(contest, job, goal):
    major, minor = torch.cuda.get_device_capability()
    arch = f"sm_{major}{minor}{'a' if major == 9 else ''}"

    def once():
        with tempfile.TemporaryDirectory() as cache:
            text = output(BUILD / "gputile", COSTS / "compile.lua", job, arch, GPUTILE_CACHE=cache)
        return [float(word) * 1e3 for word in text.split()]

    own, nvrtc = map(statistics.median, zip(*(once() for _ in range(3))))
    return [Line(contest.row.name, own, "ms", at_most(goal), config=f"and NVRTC {figure(nvrtc)} ms")]


def start_line(name, ours, folder, goal):
    """The milliseconds to a first result, beyond those of a bare context."""
    bare = functools.partial(output, build(COSTS / "bare_context.c", folder))
    ours()
    times = best_alternating({OURS: ours, "bare": bare}, 5)
    detail = f"{times[OURS] * 1e3:.0f} ms in all; a bare CUDA context takes {times['bare'] * 1e3:.0f} ms"
    return Line(name, (times[OURS] - times["bare"]) * 1e3, "ms", at_most(goal), config=detail)


@row("start", "costs")
def start(_):
    with tempfile.TemporaryDirectory() as folder:
        ours = functools.partial(output, BUILD / "gputile", COSTS / "first_result.lua", GPUTILE_CACHE=folder)
        return [start_line("start", ours, folder, 50)]


@row("start-from-bundle", "costs")
def start_from_bundle(contest):
    with tempfile.TemporaryDirectory() as folder:
        script, bundle, absent = COSTS / "first_result.lua", f"{folder}/add.kernels", f"{folder}/absent"
        output(BUILD / "gputile", "--bundle", bundle, script, GPUTILE_CACHE=folder)
        settings = {"GPUTILE_BUNDLE": bundle, "GPUTILE_NVRTC": absent, "GPUTILE_CACHE": absent}
        ours = functools.partial(output, BUILD / "gputile", script, **settings)
        return [start_line(contest.row.name, ours, folder, 30)]


@row("call", "costs")
def call(_):
    flags = f"-I{BENCH.parent / 'src'}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lgputile"
    with tempfile.TemporaryDirectory() as folder:
        plain, lending = map(float, output(build(COSTS / "call.c", folder, *flags)).split())
    return [Line("call", plain, "us", at_most(2)), Line("call, with an array", lending, "us", at_most(2))]


@row("require", "costs")
def require(_):
    command = os.environ.get("LUA", "lua5.4"), COSTS / "require.lua"
    runs = {m: functools.partial(output, *command, m, LUA_CPATH_5_4=str(BUILD / "?.so")) for m in ("gpu", "math")}
    times, resident = best_alternating(runs, 20), statistics.median(float(runs["gpu"]()) for _ in range(5))
    return [
        Line("require, time", (times["gpu"] - times["math"]) * 1e3, "ms", at_most(5)),
        Line("require, memory", resident / 1e6, "MB", at_most(3)),
    ]


def cold_compile(contest, job, ours, theirs, *args):
    """Times the first launch of a kernel with empty caches, after a trivial one has started each compiler up."""
    trivial = Config("1024w4"), *(randn(128, dtype=torch.float32) for _ in range(3))

    def first_launch(run, cache):
        def files():
            return sum(len(names) for _, _, names in os.walk(cache))

        torch.cuda.synchronize()
        before, taken = files(), host_seconds(run)
        if files() == before:
            raise RuntimeError("the launch added nothing to the empty cache, so it compiled nothing")
        torch.cuda.synchronize()
        return taken * 1e3

    config, peers = contest.configs(OURS, ours)[0], {}
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, GPUTILE_CACHE=cache), closing(State()) as lua:
        lua.job("add", *trivial)()
        taken = first_launch(lua.job(job, config, *args), cache)
    if contest.wants("Triton"):
        triton_kernels.add(*trivial)()
        getattr(triton_kernels, f"{job}_kernel").device_caches.clear()
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, TRITON_CACHE_DIR=cache):
            peers["Triton"] = first_launch(getattr(triton_kernels, job)(Config(theirs), *args), cache)
    return [Line(contest.row.name, taken, "ms", at_most(1, "Triton"), peers, config.text)]


@row("cold-compile-matmul", "hopper")
def cold_matmul(contest):
    return cold_compile(contest, "matmul", "128x256x64", "128x256x64w8s3", *rows_matmul.operands(4096, 4096, 4096))


@row("cold-compile-attention", "hopper")
def cold_attention(contest):
    return cold_compile(contest, "attention", "128x128", "128x128w8s3", *rows_attention.tensors(), True)
