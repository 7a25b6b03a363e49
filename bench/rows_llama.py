"""One decoding step of examples/llama in bf16, with random weights in the shape of Llama 3.2 1B.

The step goes from a token's id to the logits, as a graph. Its bytes are the weights and the cache, each read once.
"""

import torch
import torch.nn.functional as F
from binding import BENCH
from contest import OURS, worst_row_error
from rows_gpt2 import graphed
from table import at_least, row

LAYERS, WIDTH, INNER, HEADS, KEY_HEADS, HEAD_WIDTH, VOCABULARY = 16, 2048, 8192, 32, 8, 64, 128256
THETA, EPSILON = 500000, 1e-5
TOKENS, CONTEXT = 512, 1024  # in the cache after the step, and the room there
PEAK = 3.35e12  # an H100's bytes a second
GRAPH = "PyTorch graph"

CONFIG = f"""{{
    model_type = "llama", tie_word_embeddings = true, vocab_size = {VOCABULARY}, num_hidden_layers = {LAYERS},
    hidden_size = {WIDTH}, intermediate_size = {INNER}, num_attention_heads = {HEADS},
    num_key_value_heads = {KEY_HEADS}, head_dim = {HEAD_WIDTH}, rope_theta = {THETA}, rms_norm_eps = {EPSILON} }}"""


def random_weights(device):
    """By the names that transformers gives them. Each part of each layer matters to the logits."""
    queries, keys = HEADS * HEAD_WIDTH, KEY_HEADS * HEAD_WIDTH
    layer = {
        "input_layernorm": [WIDTH],
        "self_attn.q_proj": [queries, WIDTH],
        "self_attn.k_proj": [keys, WIDTH],
        "self_attn.v_proj": [keys, WIDTH],
        "self_attn.o_proj": [WIDTH, queries],
        "post_attention_layernorm": [WIDTH],
        "mlp.gate_proj": [INNER, WIDTH],
        "mlp.up_proj": [INNER, WIDTH],
        "mlp.down_proj": [WIDTH, INNER],
    }
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    weights = {name: torch.empty(shape, device=device, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for name, weight in weights.items():
        if weight.dim() == 1:
            weight.normal_(1, 0.1)
        else:
            weight.normal_(0, 1 if name == "embed_tokens" else weight.shape[1] ** -0.5)
    return weights


def plain_step(weights, cache, token, position):
    """The model in torch.nn.functional, in the cache's dtype. `position` counts from 0, and is the cache's last."""
    dtype = cache.dtype
    angles = position * THETA ** (torch.arange(0, HEAD_WIDTH, 2, device=cache.device) / -HEAD_WIDTH)
    cos, sin = angles.cos().repeat(2).to(dtype), angles.sin().repeat(2).to(dtype)

    def linear(x, name):
        return F.linear(x, weights[name].to(dtype))

    def norm(x, name):
        return F.rms_norm(x, [WIDTH], weights[name].to(dtype), EPSILON)

    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    x = F.embedding(token, weights["embed_tokens"]).to(dtype)
    for i, (keys, values) in enumerate(cache.unsqueeze(2)):
        h = norm(x, f"layers.{i}.input_layernorm")
        q, k, v = (linear(h, f"layers.{i}.self_attn.{part}_proj").view(1, -1, 1, HEAD_WIDTH) for part in "qkv")
        keys.index_copy_(2, position, rotate(k))
        values.index_copy_(2, position, v)
        attended = F.scaled_dot_product_attention(rotate(q), keys, values, enable_gqa=True)
        x = x + linear(attended.reshape(1, -1), f"layers.{i}.self_attn.o_proj")
        h = norm(x, f"layers.{i}.post_attention_layernorm")
        gated = F.silu(linear(h, f"layers.{i}.mlp.gate_proj")) * linear(h, f"layers.{i}.mlp.up_proj")
        x = x + linear(gated, f"layers.{i}.mlp.down_proj")
    return linear(norm(x, "norm"), "embed_tokens")


def our_step(lua, weights, cache, token, logits):
    """Returns the function that replays the step, and one that then copies its result into `logits`.

    The graph is captured at the first position. The cache holds NaN where the step must write, and beyond.
    """
    tensors = ", ".join(f'["model.{name}.weight"] = {lua.expression(weight)}' for name, weight in weights.items())
    lua.run(f"""
        package.path = [==[{BENCH.parent}/examples/?.lua;]==] .. package.path
        local weights, cache = require "llama.weights", {lua.expression(cache[..., : TOKENS - 1, :])}
        local parameters = weights.assemble(weights.check_config({CONFIG}, "config"), {{ {tensors} }}, "weights")
        llama, logits = require("llama.model").new(parameters, {CONTEXT}), {lua.expression(logits)}
        llama:append(0)
        for i = 1, #cache do
            llama.keys[i]:fill(0 / 0):slice(2, 1, {TOKENS - 1}):copy(cache[i][1])
            llama.values[i]:fill(0 / 0):slice(2, 1, {TOKENS - 1}):copy(cache[i][2])
        end
        for i = 1, {TOKENS - 1} do llama.seen[i] = 0 end
        llama:append({token.item()})""")
    return lambda: lua.run("llama.decoding.graph:launch()"), lambda: lua.run("logits[1]:copy(llama.decoding.logits)")


@row("llama", "programs")
@torch.no_grad()
def llama(contest, device="cuda"):
    weights = random_weights(device)
    cache = torch.randn(LAYERS, 2, KEY_HEADS, TOKENS, HEAD_WIDTH, device=device, dtype=torch.bfloat16)
    cache[:, 1] *= 4  # the mean of many values is small
    token, position = torch.randint(VOCABULARY, [1], device=device), torch.tensor([TOKENS - 1], device=device)
    exact = plain_step(weights, cache.float(), token, position)
    logits = torch.empty_like(exact)
    contest.expect(logits, exact, 2 * worst_row_error(plain_step(weights, cache, token, position), exact))

    def enter(side, prepare):
        """Checks the step with the copy of its logits, and leaves the step alone to be timed."""
        contest.announce(side)
        if contest.wants(side):
            replay, fetch = prepare()
            contest.peer(side, lambda: (replay(), fetch()))
            if (side, "") in contest.runs:
                contest.runs[side, ""] = replay

    def their_step():
        results = []
        replay = graphed(lambda: results.append(plain_step(weights, cache, token, position)))
        return replay, lambda: logits.copy_(results[-1])

    enter(OURS, lambda: our_step(contest.lua, weights, cache, token, logits))
    enter(GRAPH, their_step)
    size = sum(tensor.nbytes for tensor in [*weights.values(), cache])
    return contest.rates(size / PEAK, "of 3.35 TB/s", at_least(0.65))
