"""Attention's backward pass in bf16, beside cuDNN's."""

import torch
import torch.nn.functional as F
from contest import randn, worst_row_error
from rows_attention import MOST_BYTES, MOST_OPERATIONS, TOLERANCE, by_backend
from sweep import log_uniform, sweep
from torch.nn.attention import SDPBackend

WIDTHS = 64, 64, 64, 80, 96, 128, 128, 128
SHARING = 1, 1, 1, 4, 8  # heads of q to one of k and v

# What gpu.grad runs for attention, with the rounding of the sums. Only the first call delivers dk and dv.
JOB = """
function jobs.library_backward(_, q, k, v, given, dq, dk, dv, causal)
  local gpu = require "gpu"
  local backward, wanted = require "gpu.kernels.attention.backward", { q = true, k = true, v = true }
  local results, options = { gpu.attention(q, k, v, { causal = causal, logsumexp = true }) }, { causal = causal }
  local outs, is_first = { dq, dk, dv }, true
  local function launch()
    for n, sums in ipairs { backward(q, k, v, options, results, { given }, wanted) } do
      if is_first or sums.dtype ~= q.dtype then outs[n]:copy(sums) end
      sums:free()
    end
    is_first = false
  end
  return { launch = launch }
end
"""


def draw_sizes(rng):
    """Batch, heads, heads of k and v, length and width, of a case that takes a few ms at most."""
    length, width = log_uniform(rng, 256, 16384, rng.choice([1, 128, 128])), rng.choice(WIDTHS)
    while True:
        batch, shared = log_uniform(rng, 1, 64), log_uniform(rng, 2, 32)
        heads = shared * rng.choice(SHARING)
        size = batch * heads * length * width
        if heads <= 64 and 10 * size * length <= MOST_OPERATIONS and 1 << 20 <= size <= MOST_BYTES // 16:
            return batch, heads, shared, length, width


def reference(q, k, v, given, causal):
    """The three gradients in f32, with a row for each head, since those of a first query are 0."""
    leaves = [t.float().requires_grad_() for t in (q, k, v)]
    repeated = [t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in leaves]
    result = F.scaled_dot_product_attention(*repeated, is_causal=causal)
    return [t.flatten(2) for t in torch.autograd.grad(result, leaves, given.float())]


@sweep("sweep-attention-backward", 24, 1.0, 0.8)
def sweep_backward(contest, rng):
    batch, heads, shared, length, width = draw_sizes(rng)
    causal = rng.random() < 0.6
    label = f"{batch} x {heads}/{shared} x {length} x {width}{' causal' * causal}"
    q, given, dq = (randn(batch, heads, length, width) for _ in range(3))
    k, v, dk, dv = (randn(batch, shared, length, width) for _ in range(4))
    expected = reference(q, k, v, given, causal)
    contest.expect(dq, expected[0], TOLERANCE)
    contest.lua.run(JOB)
    contest.library("library_backward", q, k, v, given, dq, dk, dv, causal)
    if not all(worst_row_error(found, want) <= TOLERANCE for found, want in zip((dk, dv), expected[1:])):
        contest.failures.append(f"{label}: the gradient of k or v is wrong")

    leaves = [t.clone().requires_grad_() for t in (q, k, v)]
    result = by_backend(SDPBackend.CUDNN_ATTENTION, *leaves, causal)
    contest.unchecked("cuDNN", lambda: torch.autograd.grad(result, leaves, given, retain_graph=True))
    return label
