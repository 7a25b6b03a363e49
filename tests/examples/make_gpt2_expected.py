"""Prints gpt2_expected.json: what transformers makes of five prompts, in f32 on the CPU.

Takes a folder that holds the Hugging Face folders gpt2 and distilgpt2.
"""

import json
import sys

import torch
import transformers

PROMPTS = [
    "The quick brown fox",
    "Le café où j'ai mangé une crème brûlée était à São Paulo, près de Zürich.",
    "I love pizza 🍕🎉 and my family 👨‍👩‍👧 — it's ½ of life, 日本語 too!",
    "def add(a, b):\n\t# we'll   add 1,234.5\n    return",
    "THEY'RE  done.<|endoftext|>In 1969,\u00a0the first",
]


def cases(folder):
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    for prompt in PROMPTS:
        ids, greedy = tokeniser(prompt).input_ids, []
        for _ in range(32):
            greedy.append(model(torch.tensor([ids + greedy]), logits_to_keep=1).logits[0, -1].argmax().item())
        yield json.dumps({"prompt": prompt, "ids": ids, "greedy": greedy}, ensure_ascii=False)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    lists = {name: ",\n  ".join(cases(f"{sys.argv[1]}/{name}")) for name in ("distilgpt2", "gpt2")}
    members = [f'"{name}": [\n  {text}]' for name, text in lists.items()]
    print(f'{{"transformers": "{transformers.__version__}"', *members, sep=",\n ", end="}\n")
