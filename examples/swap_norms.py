"""Runs a PyTorch language model with normserve's RMS norm in place of its own.

pip install torch transformers
python examples/swap_norms.py
"""

from normserve.client import Client

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def swap_norms(model, client):
    """Makes each Llama RMS norm call normserve. The plans copy the weights, so load and convert the model first.

    This is for inference only: no gradient flows through the swapped norms.
    """
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            hidden = {"shape": [-1, -1, len(module.weight)], "dtype": module.weight.dtype}
            fields = {"input": hidden, "gamma": module.weight, "epsilon": module.variance_epsilon}
            module.forward = client.function(client.configure("rms_normalization", **fields))


def main():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    def complete():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])

    print("Its own norms:", repr(complete()))
    with Client.in_process(backends="cpu") as client:
        swap_norms(model, client)
        print(f"{len(client.plans())} of ours:   ", repr(complete()))


if __name__ == "__main__":
    main()
