"""Measures gputile beside its peers and prints a Markdown table. docs/performance.md has the method."""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

NEEDS = "The benchmark needs PyTorch, and for all but the group 'cpu' Triton, CuPy, SciPy and transformers"

try:
    import torch
except ImportError as missing:
    sys.exit(f"{NEEDS}: {missing}")
try:
    import triton
except ImportError:
    triton = None

from config import Config
from contest import OURS, Contest
from table import HEADER, ROWS, Line

FAMILY_NAMES = (
    "memory matmul attention pictures applications costs streams arrays array_sweep library cpu fusion gpt2 llama "
    "conv attention_options backward sparse complex fft training vulkan"
).split()
FAMILIES = {name: importlib.import_module(f"rows_{name}") for name in (FAMILY_NAMES if triton else ["cpu", "fusion"])}


def config_list(text):
    match = re.fullmatch(r"(?:(\w+):)?([^=]+)=(.+)", text)
    if not match:
        raise ValueError(text)
    return (match[1] or OURS).lower(), match[2], [Config(one).text for one in match[3].split(",")]


def parse_options():
    groups = {row.group: " ".join(other.name for other in ROWS if other.group == row.group) for row in ROWS}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=" ".join(f"Group {group}: {names}." for group, names in groups.items())
    )
    add = parser.add_argument
    add("rows", nargs="*", help="rows or groups; matmul stands for every matmul-..., and * is a wildcard")
    add("-v", "--verbose", action="store_true", help="print the time of every config")
    add("-c", "--configs", action="append", default=[], type=config_list, metavar="[PEER:]ROWS=CONFIG,...",
        help="try these configs in place of the rows' own, as in matmul=128x256x64w8s4,128x128x64")  # fmt: skip
    add("--without", default=[], type=lambda text: text.lower().split(","), metavar="PEER,...", help="leave peers out")
    add("--seed", default=1, type=int, help="of the sizes in the sweep rows (default 1)")
    add("--cases", type=int, metavar="N", help="draw this many sizes for each sweep row, in place of its own number")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--patience", default=30, type=float, metavar="SECONDS", help="when to take a step as hung (default 30)")
    options = parser.parse_intermixed_args()
    if not triton and not all(any(row.matches(pattern) for row in ROWS) for pattern in options.rows or [""]):
        sys.exit(f"{NEEDS}: there is no Triton")
    for pattern in options.rows + [rows for _, rows, _ in options.configs]:
        if not any(row.matches(pattern) for row in ROWS):
            parser.error(f"no row or group is called '{pattern}'; --help lists them")
    return options


def work(rows, options, pipe):
    """Sends the device's description, then for each row the names of its steps and a list of its lines."""
    if all(row.group == "cpu" for row in rows):
        pipe.send(FAMILIES["cpu"].describe())
    elif torch.cuda.is_available():
        pipe.send(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    else:
        sys.exit("All but the group 'cpu' need an NVIDIA GPU, and PyTorch finds none.")
    for row in rows:
        pipe.send("start")
        torch.manual_seed(1)
        contest = Contest(row, options, pipe.send)
        with patch.dict(os.environ, row.environment):
            try:
                lines = row.measure(contest)
            except Exception as error:
                contest.note(traceback.format_exc() if options.verbose else str(error)[:600])
                pipe.send([Line(row.name, failures=[*contest.failures, str(error)])])
                return  # the context may be lost
            contest.close()
        pipe.send(lines)


def measure(rows, options):
    """Yields the device's description, then each row's lines.

    A faulty kernel can lose the context, hang or crash, so the rows run in a child that is replaced after a failure.
    This process never touches the device, which lets it fork, and spares each child the import of PyTorch.
    """
    context, pending, device = multiprocessing.get_context("fork"), list(rows), None
    while pending:
        pipe, childs_end = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(pending[:], options, childs_end))
        child.start()
        childs_end.close()
        step = "start"
        try:
            while pending:
                if not pipe.poll(options.patience):
                    raise TimeoutError
                message = pipe.recv()
                if not device:
                    yield (device := message)
                elif isinstance(message, str):
                    step = message
                else:
                    pending.pop(0)
                    yield message
                    if message[0].failures and not message[0].goal:
                        break
        except (EOFError, TimeoutError) as error:
            child.join(1)
            fate = "hung" if isinstance(error, TimeoutError) else f"ended with status {child.exitcode}"
            if not device:
                sys.exit(f"No row was run: the process that opens the device {fate}.")
            name = pending.pop(0).name
            print(f"  {name}: {step}: the process {fate}", file=sys.stderr, flush=True)
            yield [Line(name, failures=[f"{step}: the process {fate}"])]
        finally:
            child.kill()
            child.join()


def main():
    options = parse_options()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC's own cache would make a cold compile warm
    chosen = {row.name: row for pattern in options.rows or ["*"] for row in ROWS if row.matches(pattern)}
    results, lines = measure(chosen.values(), options), []
    device = next(results)
    print(f"{device}\n\n{HEADER}", flush=True)

    def report(new):
        for line in new:
            lines.append(line)
            print(line.markdown(), flush=True)
        if options.json:
            records = [{**dataclasses.asdict(line), "met": line.verdict()} for line in lines]
            options.json.write_text(json.dumps({"device": device, "lines": records}, indent=1) + "\n")

    for new in results:
        report(new)
    if triton:
        report(FAMILIES["matmul"].summarise_models(lines))
    return any(line.failures for line in lines)


if __name__ == "__main__":
    sys.exit(main())
