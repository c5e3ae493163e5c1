"""Published language models as ONNX files, each in two spellings, and texts to run them on.

    python -m benchmarks.language_models FOLDER [MODEL ...]

`nodes` spells each norm out, as opset 14 must. `operators` has LayerNormalization (opset 17) or RMSNormalization
(opset 23, which only PyTorch's newer exporter writes). A file that the folder already has is kept.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

CHECKPOINTS = {
    "distilgpt2": "distilbert/distilgpt2",
    "bert": "google-bert/bert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "flan-t5": "google/flan-t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
SPELLINGS = ("nodes", "operators")
TEXTS = (
    "The quick brown fox jumps over the lazy dog.",
    "In 1905, Einstein published four papers; physics was never the same again!",
    "def mean(xs):\n    return sum(xs) / len(xs)",
    "Où est la bibliothèque ? Je ne sais pas, désolé.",
)
"""A repair sees the first alone."""


def samples(name):
    """The model's inputs for each of the texts."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS[name])
    encoded = (tokenizer(text, return_tensors="np") for text in TEXTS)
    return [{key: each[key].astype(np.int64) for key in ("input_ids", "attention_mask")} for each in encoded]


def export(name, spelling, folder):
    """The path of the model's file, which gives the last hidden states. Its samples lie beside it, as NAME.K.npz."""
    path = Path(folder, f"{name}.{spelling}.onnx")
    if path.exists():
        return path
    import torch
    from transformers import AutoModel, T5EncoderModel

    class HiddenStates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            loader = T5EncoderModel if name == "flan-t5" else AutoModel
            self.model = loader.from_pretrained(CHECKPOINTS[name], attn_implementation="eager", dtype=torch.float32)
            self.model.config.use_cache = False

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    inputs = samples(name)
    for index, sample in enumerate(inputs):
        np.savez(path.with_name(f"{name}.{index}.npz"), **sample)
    model, arguments = HiddenStates().eval(), tuple(map(torch.from_numpy, inputs[0].values()))
    names = {"input_names": list(inputs[0]), "output_names": ["hidden"]}
    partial = path.with_suffix(".partial")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if spelling == "operators" and use_rms_norm(model):
            shapes = [{1: torch.export.Dim.DYNAMIC}] * 2
            options = {"opset_version": 23, "dynamic_shapes": shapes, "external_data": False, "verbose": False}
        else:
            axes = {key: {0: "batch", 1: "tokens"} for key in (*inputs[0], "hidden")}
            options = {"opset_version": 14 if spelling == "nodes" else 17, "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(model, arguments, partial, **names, **options)
    return partial.replace(path)


def use_rms_norm(model):
    """Puts PyTorch's RMSNorm in the place of each that transformers spells out. Returns whether there was one."""
    import torch

    spelled = {name: module for name, module in model.named_modules() if hasattr(module, "variance_epsilon")}
    for name, module in spelled.items():
        norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
        norm.weight = module.weight
        model.set_submodule(name, norm)
    return bool(spelled)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for chosen in sys.argv[2:] or CHECKPOINTS:
        for each in SPELLINGS:
            print(export(chosen, each, sys.argv[1]), flush=True)
