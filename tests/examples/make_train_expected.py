"""Writes train_expected.json: the losses of transformers and PyTorch, from the weights and text of train_spec.lua."""

import json
import math
import pathlib

import torch
import transformers

STEPS, BATCH, LENGTH, LR = 20, 4, 16, 0.01
TEXT = "".join(f"{n} and {n} make {2 * n}. " for n in range(1, 41))

config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, n_positions=LENGTH, vocab_size=257)
model = transformers.GPT2LMHeadModel(config).eval()
for name, parameter in model.transformer.named_parameters():
    places = torch.arange(1, parameter.numel() + 1, dtype=torch.float64)
    is_gain = "ln_" in name and name.endswith("weight")
    parameter.data.copy_((is_gain + 0.1 * torch.sin(places * places + sum(name.encode()))).view_as(parameter))

groups = [{"params": [p], "weight_decay": 0.1 if p.dim() == 2 else 0} for p in model.parameters()]
optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95))
windows, losses = torch.tensor(list(TEXT.encode())).unfold(0, LENGTH + 1, 1), []
for step in range(1, STEPS + 1):
    numbers = range((step - 1) * BATCH + 1, step * BATCH + 1)
    rows = windows[[int(n * 0.6180339887498949 % 1 * len(windows)) for n in numbers]]
    loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    for group in optimiser.param_groups:
        group["lr"] = LR * min(20 * step / STEPS, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
    optimiser.step()
    losses.append(round(loss.item(), 6))
pathlib.Path(__file__).with_name("train_expected.json").write_text(json.dumps(losses) + "\n")
