"""gpu.conv beside cuDNN, and examples/resnet beside PyTorch's eager mode: in bf16, with channels last on both sides."""

import torch
import torch.nn.functional as F
from binding import BENCH
from contest import OURS, randn
from sweep import log_uniform, sweep
from table import at_least, row

DEPTHS, WIDTHS, CLASSES, BATCH = [3, 4, 6, 3], [256, 512, 1024, 2048], 1000, 64
STEM, EAGER = "resnet.embedder.embedder", "PyTorch eager"
CONFIG = f"""{{ model_type = "resnet", hidden_act = "relu", layer_type = "bottleneck", embedding_size = 64,
    depths = {{ {str(DEPTHS)[1:-1]} }}, hidden_sizes = {{ {str(WIDTHS)[1:-1]} }} }}"""


def resnet_layers():
    """By the names that transformers gives them: the image's side, the channels in and out, the taps and the stride."""
    layers, size, channels = {STEM: (224, 3, 64, 7, 2)}, 56, 64
    for stage, (depth, width) in enumerate(zip(DEPTHS, WIDTHS)):
        for i in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{i}", 2 if stage and not i else 1
            if not i:
                layers[f"{block}.shortcut"] = size, channels, width, 1, stride
            layers[f"{block}.layer.0"] = size, channels, width // 4, 1, 1
            layers[f"{block}.layer.1"] = size, width // 4, width // 4, 3, stride
            size, channels = size // stride, width
            layers[f"{block}.layer.2"] = size, width // 4, width, 1, 1
    return layers


def searching(benchmark=True):
    """cuDNN then times its kernels, and keeps the best."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False)


def enter_layer(contest, batch, size, channels, filters, side, stride, groups=1):
    x, weights = randn(batch, size, size, channels), randn(filters, side, side, channels // groups)

    def cudnn(x, weights, benchmark=True):
        with searching(benchmark):
            y = F.conv2d(x.permute(0, 3, 1, 2), weights.permute(0, 3, 1, 2), None, stride, side // 2, 1, groups)
        return y.permute(0, 2, 3, 1)

    reference = cudnn(x.float(), weights.float(), False)
    out = x.new_empty(reference.shape)
    contest.expect(out, reference, 1e-2)
    options = f"stride = {stride}, padding = {side // 2}, groups = {groups}, out = c"
    contest.peer(OURS, contest.function_of(f"gpu.conv(a, b, {{ {options} }})", x, weights, out))
    contest.peer("cuDNN", lambda: cudnn(x, weights))
    return f"{batch}x{size}x{size}x{channels} to {filters}, {side}x{side} by {stride}"


@sweep("sweep-conv", 32, 0.9, 0.6)
def resnet_layer(contest, rng):
    return enter_layer(contest, log_uniform(rng, 16, 256, 8), *rng.choice(sorted(set(resnet_layers().values()))))


@sweep("sweep-depthwise", 24, 0.9, 0.6)
def depthwise_layer(contest, rng):
    """As in MobileNet, EfficientNet and ConvNeXt, where smaller images have more channels."""
    size = rng.choice([112, 56, 28, 14, 7])
    side, stride = rng.choice([(3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
    channels = log_uniform(rng, 3584 // size, 10752 // size, 16)
    return enter_layer(contest, log_uniform(rng, 16, 256, 8), size, channels, channels, side, stride, channels)


def random_weights():
    """The last norm of each block is small, so that the residual stream keeps its scale."""
    weights = {"classifier.1.weight": 0.02 * randn(CLASSES, WIDTHS[-1]), "classifier.1.bias": 0.1 * randn(CLASSES)}
    for name, (_, channels, filters, side, _) in resnet_layers().items():
        taps = randn(filters, side, side, channels) * (2 / (side * side * channels)) ** 0.5
        weights[f"{name}.convolution.weight"] = taps.permute(0, 3, 1, 2)
        gain = 0.3 if name.endswith("layer.2") else 1
        for part, mean in {"weight": gain, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{name}.normalization.{part}"] = mean + 0.05 * randn(filters)
    return weights


def plain_resnet(weights, pixels):
    """The operations of torchvision's model, in the pixels' dtype."""
    layers = resnet_layers()

    def layer(x, name):
        *_, side, stride = layers[name]
        x = F.conv2d(x, weights[f"{name}.convolution.weight"].to(x.dtype), None, stride, side // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{name}.normalization.{part}"].to(x.dtype) for part in parts))

    x = F.max_pool2d(layer(pixels.permute(0, 3, 1, 2), STEM).relu_(), 3, 2, 1)
    for block in (name.removesuffix(".layer.0") for name in layers if name.endswith(".layer.0")):
        y = layer(layer(layer(x, f"{block}.layer.0").relu_(), f"{block}.layer.1").relu_(), f"{block}.layer.2")
        x = y.add_(layer(x, f"{block}.shortcut") if f"{block}.shortcut" in layers else x).relu_()
    return F.linear(x.mean((2, 3)), *(weights[f"classifier.1.{part}"].to(x.dtype) for part in ("weight", "bias")))


@row("resnet", "programs")
@torch.no_grad()
def resnet(contest):
    weights, pixels, lua = random_weights(), randn(BATCH, 224, 224, 3), contest.lua
    with searching(False):
        exact = plain_resnet(weights, pixels.float())

    def eager():
        with searching():
            return plain_resnet(weights, pixels)

    logits = torch.empty_like(exact)
    contest.expect(logits, exact, 2e-2)
    tensors = ", ".join(f'["{name}"] = {lua.expression(weight)}' for name, weight in weights.items())
    lua.run(f"classify = dofile [==[{BENCH.parent}/examples/resnet/model.lua]==] ({CONFIG}, {{ {tensors} }}, 'bf16')")
    contest.peer(OURS, contest.function_of("local logits <close> = classify(a) b:copy(logits)", pixels, logits))
    contest.peer(EAGER, eager)
    return contest.rates(BATCH, "images/s", at_least(1.2, EAGER))
