"""One training step of examples/train: GPT-2 of 124 million parameters on 16 x 1024 tokens, bf16 products, AdamW.

Each side starts from the same weights and repeats one batch, with the gradients clipped to a norm of 1. The sides run
one after another, each with empty caches, and times are the host's, up to the loss on the host.
"""

import gc
import os
import statistics
import tempfile
import threading
from contextlib import closing, contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from binding import BENCH, State
from contest import host_seconds
from table import Line, at_least, at_most, row

LAYERS, HEADS, WIDTH, VOCABULARY, BATCH, LENGTH = 12, 12, 768, 50257, 16, 1024
LR, STEPS, WARM_UP, MANY_STEPS = 1e-4, 13, 3, 1000
LOSS_TOLERANCE = 0.02
EAGER, COMPILED = "PyTorch", "torch.compile"


def random_weights():
    """On the CPU, by the names that transformers gives them."""
    shapes = {"wte": [VOCABULARY, WIDTH], "wpe": [LENGTH, WIDTH], "ln_f": [WIDTH]}
    layer = {
        "ln_1": [WIDTH],
        "attn.c_attn": [WIDTH, 3 * WIDTH],
        "attn.c_proj": [WIDTH, WIDTH],
        "ln_2": [WIDTH],
        "mlp.c_fc": [WIDTH, 4 * WIDTH],
        "mlp.c_proj": [4 * WIDTH, WIDTH],
    }
    shapes |= {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    weights = {f"{name}.weight": 0.02 * torch.randn(shape) + (len(shape) == 1) for name, shape in shapes.items()}
    return weights | {f"{name}.bias": torch.zeros(shape[-1]) for name, shape in shapes.items() if name[0] != "w"}


def plain_loss(weights, rows):
    def norm(x, name):
        return F.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

    x = (F.embedding(rows[:, :-1], weights["wte.weight"]) + weights["wpe.weight"]).flatten(0, 1)
    for i in range(LAYERS):
        qkv = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn").view(BATCH, LENGTH, 3, HEADS, -1)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + linear(attended.transpose(1, 2).reshape(-1, WIDTH), f"h.{i}.attn.c_proj")
        wide = F.gelu(linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"), approximate="tanh")
        x = x + linear(wide, f"h.{i}.mlp.c_proj")
    # Padded as ours is, so that its rows are aligned.
    head = F.pad(weights["wte.weight"], [0, 0, 0, -VOCABULARY % 64])
    return F.cross_entropy(F.linear(norm(x, "ln_f"), head)[:, :VOCABULARY], rows[:, 1:].flatten())


def take_steps(step):
    """Gives the losses, the seconds of the first step, and the median of the later ones."""
    losses = []
    seconds = [host_seconds(lambda: losses.append(step())) for _ in range(STEPS)]
    return losses, seconds[0], statistics.median(seconds[WARM_UP:])


def theirs(start, rows, loss_of):
    """Gives what take_steps does, and the peak bytes."""
    on_gpu = rows.is_cuda
    before = torch.cuda.memory_allocated() if on_gpu else 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    weights = {name: weight.to(rows.device, copy=True).requires_grad_() for name, weight in start.items()}
    groups = [
        {"params": [w for w in weights.values() if w.dim() == rank], "weight_decay": decay}
        for rank, decay in [(2, 0.1), (1, 0)]
    ]
    optimiser = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), fused=True)

    def step():
        with torch.autocast(rows.device.type, torch.bfloat16):
            loss = loss_of(weights, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return *take_steps(step), torch.cuda.max_memory_allocated() - before if on_gpu else 1


def ours(start, rows, as_graph):
    """Likewise. The first step includes the capture."""
    found = torch.zeros(2, dtype=torch.float64)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, GPUTILE_CACHE=cache),
        closing(State(on_gpu=rows.is_cuda)) as lua,
    ):
        weights = ", ".join(f'["{name}"] = {lua.expression(weight)}:to(device)' for name, weight in start.items())
        lua.run(f"""
            package.path = [==[{BENCH.parent}/examples/?.lua;]==] .. package.path
            local gpu, device, found = require "gpu", "{rows.device}", {lua.expression(found)}
            gpu.use(device)
            local config = {{ n_layer = {LAYERS}, n_head = {HEADS}, n_embd = {WIDTH} }}
            local _, train = require("train.model").trainer({{ {weights} }}, config, "bf16", gpu.full(1, {LR}))
            local rows, loss, graph = {lua.expression(rows)}:clone(), gpu.zeros(1)
            function step()
              graph = graph or {lua.expression(as_graph)} and gpu.capture(function() train(rows, loss) end)
              if graph then graph:launch() else train(rows, loss) end
              found:copy {{ loss[1], gpu.memory().peak }}
            end""")
        return *take_steps(lambda: lua.run("step()") or found[0].item()), found[1].item()


@contextmanager
def taking_long(contest, side, minutes=5):
    """Keeps a side that is compiling from being taken as hung."""
    done = threading.Event()

    def announce():
        for _ in range(6 * minutes):
            contest.announce(side)
            if done.wait(10):
                return

    thread = threading.Thread(target=announce)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@row("training", "programs")
def training(contest, device="cuda"):
    from torch._inductor.utils import fresh_cache

    start, rows = random_weights(), torch.randint(VOCABULARY, [BATCH, LENGTH + 1], device=device)

    def compiled():
        with fresh_cache():
            return theirs(start, rows, torch.compile(plain_loss, dynamic=False, fullgraph=True))

    sides = {EAGER: lambda: theirs(start, rows, plain_loss)}
    sides |= {"graph": lambda: ours(start, rows, True), "no graph": lambda: ours(start, rows, False)}
    sides |= {COMPILED: compiled} if contest.wants(COMPILED) else {}
    results = {}
    for side, run in sides.items():
        with taking_long(contest, side):
            losses, *results[side] = run()
        gc.collect()
        torch.cuda.empty_cache()
        if side == EAGER:
            expected = losses
        if not all(abs(loss - want) <= LOSS_TOLERANCE for loss, want in zip(losses, expected)):
            raise ValueError(f"WRONG RESULT: the losses of {side} are {losses}, against {expected}")

    lines = []
    for config in "graph", "no graph":
        for title, unit, goal, figure in [
            ("a step", "steps/s", at_least(0.95, COMPILED), lambda first, later, peak: 1 / later),
            ("peak memory", "GB", at_most(1.1, COMPILED), lambda first, later, peak: peak / 1e9),
            ("the first step", "s", at_most(0.333, COMPILED), lambda first, later, peak: first),
        ]:
            peers = {side: figure(*results[side]) for side in (EAGER, COMPILED) if side in results}
            lines.append(Line(f"training, {title}", figure(*results[config]), unit, goal, peers, config))
    return lines


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory_growth(device, as_graph):
    """How many bytes the device's peak and the process's resident memory gain after the first tenth of the steps."""
    found = torch.zeros(2, dtype=torch.float64)
    with closing(State(on_gpu=device != "cpu")) as lua:
        lua.run(f"""
            package.path = [==[{BENCH.parent}/examples/?.lua;]==] .. package.path
            local gpu, model, found = require "gpu", require "train.model", {lua.expression(found)}
            gpu.use "{device}"
            local config = {{ n_layer = 1, n_head = 2, n_embd = 128, vocab_size = 1000, n_positions = 128 }}
            local _, train = model.trainer(model.new(config), config, "bf16", gpu.full(1, {LR}))
            local rows, loss = gpu.randint(0, 999, {{ 8, 129 }}), gpu.zeros(1)
            local graph = {lua.expression(as_graph)} and gpu.capture(function() train(rows, loss) end)
            function steps(count)
              for _ = 1, count do
                if graph then graph:launch() else train(rows, loss) end
                found:copy {{ loss[1], gpu.memory().peak }}
              end
            end""")
        figures = []
        for count in MANY_STEPS // 10, MANY_STEPS - MANY_STEPS // 10:
            lua.run(f"steps({count})")
            figures.append((*found.tolist(), resident_bytes()))
    loss, on_device, on_host = (last - first for first, last in zip(*figures))
    if not loss < 0:
        raise ValueError(f"WRONG RESULT: the loss went from {figures[0][0]} to {figures[1][0]}")
    return on_device, on_host


@row("training-flat", "programs")
def training_flat(contest, device="cuda:0"):
    lines = []
    for config in "graph", "no graph":
        with taking_long(contest, config):
            on_device, on_host = memory_growth(device, config == "graph")
        # The collector and the host's allocator do not free at the same moments in every step.
        lines.append(Line("training, growth of the device's peak", on_device / 1e6, "MB", at_most(0.1), config=config))
        lines.append(Line("training, growth of the host's memory", on_host / 1e6, "MB", at_most(2), config=config))
    return lines
