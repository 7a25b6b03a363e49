"""examples/gpt2 in bf16, with random weights in the shape of GPT-2's smallest model.

Times are the host's, from the prompt's ids to each token's id on the host, as a program that streams text sees them.
We draw from the top 40; the peers take the greatest logit, which costs less.
"""

import copy
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from binding import BENCH
from contest import OURS, best_alternating, worst_row_error
from table import Line, at_least, at_most, row
from torch.nn.attention import SDPBackend, sdpa_kernel

CONTEXT = 1024
PROMPT, TOKENS = 512, 64  # for decoding
EAGER, GRAPH = "transformers", "PyTorch graph"


def random_model(device):
    """In f32, with weights that bf16 holds exactly, and biases and gains that matter."""
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.02 * torch.randn_like(parameter)).bfloat16())
    return model


def graphed(run):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


class Eager:
    def __init__(self, model):
        self.model = model

    # Without cuDNN, which builds a plan for each new length of the keys.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    def forward(self, ids, cache):
        output = self.model(ids.view(1, -1), past_key_values=cache, use_cache=True, logits_to_keep=1)
        self.logits, self.cache = output.logits[0], output.past_key_values
        self.token = self.logits.argmax()
        return self.token.item()

    def read(self, ids):
        return self.forward(torch.tensor(ids, device=self.model.device), None)

    def step(self):
        return self.forward(self.token, self.cache)


class Plain:
    """The model in torch.nn.functional with a static cache. The step is one graph, and so is each length of prompt."""

    def __init__(self, model):
        self.net, config, like = model.transformer, model.config, model.lm_head.weight
        self.shape = config.n_head, config.n_embd // config.n_head
        self.cache = like.new_zeros(config.n_layer, 2, 1, config.n_head, CONTEXT, self.shape[1])
        self.logits, self.places = like.new_empty(1, config.vocab_size), torch.arange(CONTEXT, device=like.device)
        self.ids, self.token, self.position = (self.places.new_zeros(n) for n in (CONTEXT, 1, 1))
        self.replay_step = graphed(lambda: self.forward(self.token, self.position))
        self.replay_read = {
            n: graphed(lambda n=n: self.forward(self.ids[:n], self.places[:n])) for n in (PROMPT, CONTEXT)
        }

    def forward(self, ids, positions):
        net, n = self.net, len(ids)
        x = net.wte(ids) + net.wpe(positions)
        if n == 1:
            mask = torch.zeros_like(self.places, dtype=x.dtype).masked_fill(self.places > positions, -torch.inf)
        for block, cache in zip(net.h, self.cache):
            qkv = block.attn.c_attn(block.ln_1(x)).view(1, n, 3, *self.shape).permute(2, 0, 3, 1, 4)
            if n == 1:
                cache.index_copy_(3, positions, qkv[1:])
                attended = F.scaled_dot_product_attention(qkv[0], *cache, attn_mask=mask.view(1, 1, 1, -1))
            else:
                cache[..., :n, :] = qkv[1:]
                attended = F.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + block.attn.c_proj(attended.transpose(1, 2).reshape(n, -1))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        torch.mm(net.ln_f(x[-1:]), net.wte.weight.T, out=self.logits)
        torch.argmax(self.logits, 1, out=self.token)
        torch.add(positions[-1:], 1, out=self.position)

    def read(self, ids):
        self.ids[: len(ids)] = torch.tensor(ids)
        self.replay_read[len(ids)]()
        return self.token.item()

    def step(self):
        self.replay_step()
        return self.token.item()


class Ours:
    def __init__(self, lua, model, prompt):
        self.lua, self.results = lua, torch.zeros(1, model.config.vocab_size + 1, device=model.device)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            lua.run(f"""
                package.path = [==[{BENCH.parent}/examples/?.lua;]==] .. package.path
                gpt2, results = require("gpt2.model").load([==[{folder}]==], "bf16"), {lua.expression(self.results)}
                prompt = {{{", ".join(map(str, prompt))}}}""")

    def read(self, ids):
        self.lua.run(f"""
            gpt2:read(table.move(prompt, 1, {len(ids)}, 1, {{}}))
            next_token = gpt2:generate {{ tokens = {CONTEXT}, top_k = 40, temperature = 1, seed = 1 }}
            token = next_token()""")

    def step(self):
        self.lua.run("token = next_token()")

    def fetch(self):
        self.lua.run("results:slice(2, 1, -2):copy(gpt2.logits); results:slice(2, -1):fill(token)")
        return int(self.results[0, -1].item()), self.results[:, :-1].clone()


def logit_error(side, exact, prompt):
    """The worst against f32: after the whole prompt, and at each of some steps after a part of it."""
    errors = []
    for length, steps in (CONTEXT, 0), (PROMPT, 8):
        ids, results = prompt[:length], []
        for step in range(steps + 1):
            token = side.step() if step else side.read(ids)
            results.append(side.fetch() if isinstance(side, Ours) else (token, side.logits.clone()))
        tokens, logits = zip(*results)
        text = torch.tensor([ids + list(tokens[:-1])], device=exact.device)
        errors.append(worst_row_error(torch.cat(logits), exact(text, logits_to_keep=steps + 1).logits[0]))
    return torch.tensor(errors).max().item()


@row("gpt2", "programs")
@torch.no_grad()
def gpt2(contest):
    contest.announce("importing transformers")
    exact = random_model("cuda")
    model, prompt = copy.deepcopy(exact).bfloat16(), torch.randint(exact.config.vocab_size, [CONTEXT]).tolist()
    contest.announce("loading")
    sides = {OURS: Ours(contest.lua, model, prompt), EAGER: Eager(model), GRAPH: Plain(model)}
    errors = {}
    for name, side in sides.items():
        contest.announce(f"checking {name}")
        errors[name] = logit_error(side, exact, prompt)
    for name, error in errors.items():
        if not error <= 2 * errors[EAGER]:
            raise ValueError(f"WRONG RESULT: the logits of {name} are off by {error:.2g}, against {errors[EAGER]:.2g}")

    def start(name):
        sides[name].read(prompt[:PROMPT])
        sides[name].step()

    def decode(side):
        for _ in range(TOKENS):
            side.step()

    contest.announce("timing")
    decoding = best_alternating({name: partial(decode, side) for name, side in sides.items()}, 3, start)
    reading = best_alternating({name: partial(side.read, prompt) for name, side in sides.items()}, 15)
    rates, delays = {k: TOKENS / t for k, t in decoding.items()}, {k: t * 1e3 for k, t in reading.items()}
    errors = {name: 100 * error for name, error in errors.items()}
    return [
        Line("gpt2, logits' error", errors.pop(OURS), "%", at_most(1, EAGER), errors),
        Line("gpt2, decode beside eager", rates[OURS], "tokens/s", at_least(5, EAGER), {EAGER: rates[EAGER]}),
        Line("gpt2, decode beside a graph", rates[OURS], "tokens/s", at_least(1.2, GRAPH), {GRAPH: rates[GRAPH]}),
        Line("gpt2, prompt of 1024", delays.pop(OURS), "ms", at_most(1, GRAPH), delays),
    ]
