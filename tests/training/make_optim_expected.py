"""Writes optim_expected.json: PyTorch's parameters after the steps that optim_spec.lua takes."""

import json
import pathlib

import torch

CASES = {
    "sgd": ("sgd", {"lr": 0.1}),
    "sgd with momentum and decay": ("sgd", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    "sgd with Nesterov's momentum": ("sgd", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    "adamw": ("adamw", {}),
    "adamw with every option": ("adamw", {"lr": 0.1, "betas": [0.5, 0.9], "eps": 0.01, "weight_decay": 0.3, "max_norm": 9}),
}

expected = {}
for title, (kind, options) in CASES.items():
    w = torch.tensor([[1, -2], [0.5, 3]], dtype=torch.float64)
    b = torch.tensor([0.25, -1, 2], dtype=torch.float64)
    settings = {name: value for name, value in options.items() if name != "max_norm"}
    optimiser = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind]([w, b], **settings)
    for step in range(1, 6):
        w.grad, b.grad = w * step - 1, b * step - 1
        if "max_norm" in options:
            torch.nn.utils.clip_grad_norm_([w, b], options["max_norm"])
        optimiser.step()
    expected[title] = {"kind": kind, "options": options, "w": w.tolist(), "b": b.tolist()}
lines = ",\n".join(f"{json.dumps(title)}: {json.dumps(case)}" for title, case in expected.items())
pathlib.Path(__file__).with_name("optim_expected.json").write_text("{\n" + lines + "\n}\n")
