"""GPT-2's next word is wrong in float16 arithmetic, and right after a repair that saw one other sentence.

Normserve only repairs here. ONNX Runtime's converter makes the float16 models, and ONNX's own evaluator runs them,
since it rounds every result as a phone's accelerator does. It needs no server:

    make peers
    .venv/bin/python examples/gpt2_float16.py
"""

import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoModelForCausalLM, AutoTokenizer

from normserve.client import Client

CHECKPOINT = "distilbert/distilgpt2"
SAMPLE = "The quick brown fox jumps over the lazy dog."
PROMPTS = ("Once upon a", "Thank you very", "On the other", "The capital of the United")


class NextWord(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, attn_implementation="eager")

    def forward(self, ids):
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=1).logits[0, -1]


def in_float16(path, prompts):
    """The likeliest next token for each prompt."""
    evaluator = ReferenceEvaluator(convert_float_to_float16(onnx.load(path), op_block_list=[]))
    with np.errstate(all="ignore"):
        return [int(evaluator.run(None, {"ids": ids.numpy()})[0].argmax()) for ids in prompts]


@torch.no_grad()
def main(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(CHECKPOINT), NextWord().eval()
    sample, *prompts = (tokenizer(text, return_tensors="pt").input_ids for text in (SAMPLE, *PROMPTS))
    right = [int(model(ids).argmax()) for ids in prompts]
    original, repaired = folder / "gpt2.onnx", folder / "repaired.onnx"
    with warnings.catch_warnings(action="ignore"):
        inputs = {"input_names": ["ids"], "dynamic_axes": {"ids": {1: "tokens"}}}
        torch.onnx.export(model, (sample,), original, opset_version=14, dynamo=False, **inputs)

    with Client.in_process(backends="cpu") as client:
        norms = client.repair(original, repaired, sample=sample.numpy())["norms"]
    overflowing = [norm for norm in norms if norm["float16"] == "overflows"]
    print(f"{len(overflowing)} of {len(norms)} norms overflow; the first is {overflowing[0]['name']}.\n")

    before, after = in_float16(original, prompts), in_float16(repaired, prompts)
    print(f"{'':30}{'Float32':12}{'Float16':12}Float16, repaired")
    for prompt, *tokens in zip(PROMPTS, right, before, after, strict=True):
        print(f"{prompt:30}" + "".join(f"{tokenizer.decode(token)!r:12}" for token in tokens))
    if after != right:
        sys.exit("The repaired model differs from PyTorch.")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
