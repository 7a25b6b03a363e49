"""Prints resnet_expected.json: the logits that transformers gives examples/rocket.jpg in f32, by tiny ResNets and a
real one.

Takes the Hugging Face folder of microsoft/resnet-50, and runs from the repository's root.
"""

import json
import sys

import torch
import transformers
from PIL import Image

PREPROCESSOR = {"size": 32, "crop_pct": 0.875, "resample": 3, "image_mean": [0.5, 0.4, 0.3]}
PREPROCESSOR["image_std"] = [0.2, 0.3, 0.4]
SIZES = {"model_type": "resnet", "hidden_act": "relu", "embedding_size": 16, "id2label": dict(enumerate("abcdef"))}
CONFIGS = {
    "bottleneck": {"layer_type": "bottleneck", "depths": [2, 1], "hidden_sizes": [32, 64]},
    "basic": {"layer_type": "basic", "depths": [1, 1], "hidden_sizes": [16, 24]},
}


def logits(model, processor):
    pixels = processor(Image.open("examples/rocket.jpg"), return_tensors="pt")["pixel_values"]
    return [round(value, 4) for value in model.eval()(pixels).logits[0].tolist()]


def tiny(config):
    """The spec makes the same weights, from the same sequence."""
    model, state, tensors = transformers.ResNetForImageClassification(transformers.ResNetConfig(**config)), 1, []
    for name, tensor in model.state_dict().items():
        if tensor.dim():
            values = [(state := state * 48271 % 2147483647) % 65 - 32 for _ in range(tensor.numel())]
            is_factor = name.endswith(("normalization.weight", "running_var"))
            tensor.copy_(torch.tensor(values).view_as(tensor) / 128 + is_factor)
            tensors.append([name, *tensor.shape])
    processor = transformers.ConvNextImageProcessorPil(**PREPROCESSOR)
    return {"config": json.dumps(config), "tensors": tensors, "logits": logits(model, processor)}


with torch.no_grad():
    real = transformers.ResNetForImageClassification.from_pretrained(sys.argv[1])
    expected = {
        "preprocessor": json.dumps(PREPROCESSOR),
        "models": {name: tiny(SIZES | config) for name, config in CONFIGS.items()},
        "real": logits(real, transformers.ConvNextImageProcessorPil.from_pretrained(sys.argv[1])),
    }
print(json.dumps(expected, separators=(",", ":")))
