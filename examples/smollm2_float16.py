"""SmolLM2's next word is wrong in float16 on WebGPU, and right after a repair that saw one other sentence.

Both float16 models really run on ONNX Runtime's WebGPU provider: on this machine's GPU or, if it has none, on an
emulator such as Mesa's lavapipe. It needs no server:

    make peers
    .venv/bin/python examples/smollm2_float16.py
"""

import os
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
import onnxruntime_ep_webgpu as webgpu
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoModelForCausalLM, AutoTokenizer

from normserve.client import Client

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = "The quick brown fox jumps over the lazy dog."
PROMPTS = ("Thank you very", "On the other", "The capital of the United")
"""Each has one clear next word. Where two words nearly tie, rounding to float16 can swap them in any model."""


class NextWord(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, attn_implementation="eager", dtype=torch.float32)

    def forward(self, ids):
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=1).logits[0, -1]


def on_webgpu(model, prompts):
    """The likeliest next token for each prompt."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == webgpu.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [int(session.run(None, {"ids": ids.numpy()})[0].argmax()) for ids in prompts]


@torch.no_grad()
def main(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(CHECKPOINT), NextWord().eval()
    sample, *prompts = (tokenizer(text, return_tensors="pt").input_ids for text in (SAMPLE, *PROMPTS))
    right = [int(model(ids).argmax()) for ids in prompts]
    original, repaired = folder / "smollm2.onnx", folder / "repaired.onnx"
    with warnings.catch_warnings(action="ignore"):
        inputs = {"input_names": ["ids"], "dynamic_axes": {"ids": {1: "tokens"}}}
        torch.onnx.export(model, (sample,), original, opset_version=14, dynamo=False, **inputs)

    with Client.in_process(backends="cpu") as client:
        report = client.repair(
            original, repaired, sample=sample.numpy(), target="webgpu", dtype="float16", timeout=None
        )
    [target] = report["targets"]
    print(f"Repaired {sum(norm['repaired'] for norm in report['norms'])} of {len(report['norms'])} norms.")
    print(f"On {target['device']}, the logits were off by {target['float16_error']:.2g}.")
    print(f"They are now off by {target['float16_error_after']:.2g}.\n")

    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    onnxruntime.register_execution_provider_library(webgpu.get_ep_name(), webgpu.get_library_path())
    before = on_webgpu(convert_float_to_float16(onnx.load(original), force_fp16_initializers=True), prompts)
    after = on_webgpu(onnx.load(repaired), prompts)
    print(f"{'':30}{'Float32':12}{'Float16':18}Float16, repaired")
    for prompt, *tokens in zip(PROMPTS, right, before, after, strict=True):
        print("{:30}{!r:12}{!r:18}{!r}".format(prompt, *map(tokenizer.decode, tokens)))
    if after != right:
        sys.exit("The repaired model differs from PyTorch.")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
