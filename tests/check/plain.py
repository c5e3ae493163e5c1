"""A right RMS norm and a wrong one, shared by the tests of functions, files and routes."""

import numpy as np

RMS = "rms_normalization"


def rms(input, gamma, epsilon, count=None):
    x = input.astype(np.float32)
    power = np.square(x).sum(-1, keepdims=True) / (count or x.shape[-1])
    return (x / np.sqrt(power + epsilon) * gamma).astype(input.dtype)


def padded(input, gamma, epsilon):
    return rms(input, gamma, epsilon, count=-(-input.shape[-1] // 8) * 8)


def write_results(folder, manifest, kernel):
    for case in manifest["cases"]:
        tensors = {slot: np.load(folder / path) for slot, path in case["tensors"].items()}
        np.save(folder / case["outputs"]["output"], kernel(**tensors, **case["attributes"]))


def codes(report):
    return [hint["code"] for hint in report["hints"]]
