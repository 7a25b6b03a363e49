"""Vulkan's back end beside CUDA's, on the same card. vulkan.lua has the cases."""

import statistics
import subprocess

from binding import BENCH, BUILD
from table import Line, at_least, at_most, row

PEER = "our CUDA"


def timed(contest, group):
    """Yields each case's name, and its seconds through CUDA and through Vulkan."""
    with subprocess.Popen([BUILD / "gputile", BENCH / "vulkan.lua", group], stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            name, cuda, vulkan = line.split("\t")
            contest.announce(f"after {name}")
            yield name, float(cuda), float(vulkan)
    if child.returncode != 0:
        raise RuntimeError(f"vulkan.lua ended with status {child.returncode}")


def share(name, cuda, vulkan, least):
    took = f"{vulkan * 1e6:.0f} us"
    return Line(f"vulkan, {name}", cuda / vulkan, f"x {PEER}", least and at_least(least), config=took)


@row("vulkan-memory", "vulkan")
def memory(contest):
    lines = [share(*case, 0.7) for case in timed(contest, "memory")]
    mean = statistics.geometric_mean(line.value for line in lines)
    return [*lines, Line("vulkan-memory, mean", mean, f"x {PEER}", at_least(0.9))]


# Vulkan has nothing like wgmma, so CUDA is held to mma.sync. It keeps TMA.
@row("vulkan-products", "vulkan", environment={"GPUTILE_ARCH": "sm_90"})
def products(contest):
    return [share(name, *times, 0.6 if name.endswith(" f16") else None) for name, *times in timed(contest, "products")]


@row("vulkan-llama", "vulkan")
def llama(contest):
    return [share(*case, 0.6) for case in timed(contest, "llama")]


@row("vulkan-launch", "vulkan")
def launch(contest):
    lines = []
    for name, cuda, vulkan in timed(contest, "launch"):
        goal = at_most(2, PEER) if name.endswith("host") else None
        lines.append(Line(f"vulkan, {name}", vulkan * 1e6, "us", goal, {PEER: cuda * 1e6}))
    return lines
