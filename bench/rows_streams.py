"""Pinned copies, overlap on streams, and the replay of a graph."""

import torch
from binding import BENCH
from contest import OURS, randn
from table import at_least, row

COPY_LENGTH = 1 << 24
CHUNKS, CHUNK_LENGTH = 16, 1 << 20
GRAPH_KERNELS = 100


def enter(contest, side, job, *args):
    """Checks a job of streams.lua, with the copy that fetches its result, and enters it without that copy."""
    lua = contest.lua
    queue, fetch, arguments = lua.hold(None), lua.hold(None), ", ".join(map(lua.expression, args))
    lua.run(f"{queue}, {fetch} = dofile [==[{BENCH / 'streams.lua'}]==].{job}({arguments})")
    contest.check(lambda: lua.run(f"{queue}() if {fetch} then {fetch}() end"))
    contest.runs[side, ""] = lambda: lua.run(f"{queue}()")


@row("pinned-download", "streams", "download")
@row("pinned-upload", "streams", "upload")
def pinned(contest, job):
    source, out = (randn(COPY_LENGTH, dtype=torch.float32) for _ in range(2))
    host = source.cpu().pin_memory()
    contest.expect(out, source, 0)
    enter(contest, OURS, job, source, out)
    to, origin = (out, host) if job == "upload" else (host, source)
    contest.unchecked("PyTorch", lambda: to.copy_(origin, non_blocking=True))
    return contest.bandwidth(4 * COPY_LENGTH, at_least(0.95, "PyTorch"))


@row("pipeline", "streams")
def pipeline(contest):
    source = torch.randint(100, (CHUNKS, CHUNK_LENGTH), device="cuda", dtype=torch.float32)
    out, steps, lua = torch.empty_like(source), torch.zeros(1, device="cuda"), contest.lua
    lua.run(f"{lua.expression(steps)}[1] = dofile [==[{BENCH / 'streams.lua'}]==].balance({CHUNK_LENGTH})")
    contest.expect(out, source + steps, 0)
    enter(contest, OURS, "pipeline", source, out, int(steps), True)
    enter(contest, "one stream", "pipeline", source, out, int(steps), False)
    return contest.bandwidth(4 * source.numel(), at_least(1.8, "one stream"))


@row("graph", "streams")
def graph(contest):
    a, theirs = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    contest.expect(a, a.add(GRAPH_KERNELS), 0, a.zero_)
    enter(contest, OURS, "graph", a, GRAPH_KERNELS)
    with torch.cuda.graph(theirs):
        for _ in range(GRAPH_KERNELS):
            a.add_(1)
    contest.peer("PyTorch", theirs.replay)
    return contest.rates(GRAPH_KERNELS / 1e6, "kernels/us", at_least(1, "PyTorch"))
