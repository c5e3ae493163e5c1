"""The peers, set up for their best times.

Each takes (job, input arrays, threads), and gives a call to time and one that returns the outputs to check.
OpenVINO and ONNX Runtime write into arrays that exist already, which favours them: normserve, PyTorch and OpenCV
return new ones.
"""

import os
import sys
from functools import cache, partial
from importlib.util import find_spec

import numpy as np

from benchmarks.cpu_jobs import empty_outputs
from normserve.tensors import DType, Layout, raw_bytes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO uses a stub that sends nothing.


def _onnx_model(job):
    """The serialized graph, and the shapes of its inputs and of its outputs."""
    from onnx import helper, numpy_helper

    steps, source, outputs = job.onnx, "x", job.outputs.values()
    shape, output_shape = job.stored_shape, job.outputs["output"].shape
    if job.layout is Layout.NHWC and job.pointwise:
        shape = output_shape = (int(np.prod(shape[:-1])), shape[-1])
    elif job.layout is Layout.NHWC:
        source = "stored"
        if job.outputs["output"].layout is Layout.NHWC:
            steps = [*steps, ("Transpose", "_", {"perm": [0, 2, 3, 1]})]
    nodes = [helper.make_node("Transpose", [source], ["x"], perm=[0, 3, 1, 2])] * (source != "x")
    for index, (operator, inputs, attributes) in enumerate(steps):
        inputs = [f"y{index - 1}" if name == "_" else name for name in inputs.split()]
        results = [f"y{index}", "", "", "sum"] if "residual" in inputs else [f"y{index}"]
        nodes.append(helper.make_node(operator, inputs, results, **attributes))

    def weight(name, value):
        as_data = not job.dtype.is_integer
        return numpy_helper.from_array(np.asarray(value, job.dtype.numpy if as_data else None), name)

    def described(names, tensors, shape):
        kinds = [helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy) for tensor in tensors]
        return [helper.make_tensor_value_info(name, kind, shape) for name, kind in zip(names, kinds, strict=False)]

    graph = helper.make_graph(
        nodes,
        "job",
        described([source, "residual"], job.inputs.values(), shape),
        described([nodes[-1].output[0], "sum"], outputs, output_shape),
        [weight(*each) for each in (job.parameters | job.constants).items()],
    )
    opset = 23 if job.operator == "rms_normalization" else 21
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), shape, output_shape


@cache
def _openvino_core():
    import openvino

    return openvino.Core()


def openvino(job, inputs, threads):
    import openvino as ov

    model, shape, output_shape = _onnx_model(job)
    # Pinning would tie this process's main thread, and so every other contender, to one processor.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    core, outputs = _openvino_core(), empty_outputs(job)
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    for ports, arrays, extents in (compiled.inputs, inputs, shape), (compiled.outputs, outputs, output_shape):
        for port, array in zip(ports, arrays, strict=True):
            request.set_tensor(port, ov.Tensor(raw_bytes(array), ov.Shape(extents), port.element_type))

    def run():
        request.infer(share_outputs=True, decode_strings=False)
        return outputs

    return run, run


def onnxruntime(job, inputs, threads):
    import onnxruntime as ort
    from onnx import helper

    model, shape, output_shape = _onnx_model(job)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding, outputs = session.io_binding(), empty_outputs(job)
    for bind, ports, arrays, extents in (
        (binding.bind_input, session.get_inputs(), inputs, shape),
        (binding.bind_output, session.get_outputs(), outputs, output_shape),
    ):
        for port, array in zip(ports, arrays, strict=True):
            bind(port.name, "cpu", 0, helper.np_dtype_to_tensor_dtype(array.dtype), extents, array.ctypes.data)

    def run():
        session.run_with_iobinding(binding)
        return outputs

    return run, run


def to_torch(job, array):
    """A tensor on the array's memory. NHWC data becomes a channels-last view, as PyTorch has it."""
    import torch

    tensor = torch.from_numpy(raw_bytes(array)).view(getattr(torch, job.dtype)).view(array.shape)
    return tensor.permute(0, 3, 1, 2) if job.layout is Layout.NHWC else tensor


def from_torch(tensor, wanted):
    """The inverse of `to_torch`, for a result whose descriptor is `wanted`."""
    import torch

    tensor = tensor.permute(0, 2, 3, 1) if wanted.layout is Layout.NHWC else tensor
    return tensor.contiguous().view(torch.uint8).numpy().view(wanted.dtype.numpy)


def pytorch(job, inputs, threads):
    import torch

    torch.set_num_threads(threads)
    tensors = [to_torch(job, array) for array in inputs]
    parameters = {name: torch.from_numpy(value) for name, value in job.parameters.items()}
    if job.residual or job.operator == "rms_normalization":  # With float32 weights, a half type takes a slower path.
        parameters = {name: value.to(tensors[0].dtype) for name, value in parameters.items()}

    run = partial(job.torch, torch.nn.functional, *tensors, **parameters)
    return run, lambda: map(from_torch, run() if job.residual else [run()], job.outputs.values())


def opencv(job, inputs, threads):
    """It has image normalization alone, to float32."""
    import cv2

    if job.outputs["output"].dtype is not DType.FLOAT32:
        raise NotImplementedError("blobFromImages writes no float16")
    cv2.setNumThreads(threads)
    settings = cv2.dnn.Image2BlobParams()
    settings.mean = (255 * job.parameters["mean"]).tolist()
    settings.scalefactor = (1 / (255 * job.parameters["std"])).tolist()
    images = list(inputs[0])

    def run():
        return [cv2.dnn.blobFromImagesWithParams(images, param=settings)]

    return run, run


_NEEDS = {
    "OpenVINO": (openvino, "openvino", "onnx"),
    "ONNX Runtime": (onnxruntime, "onnxruntime", "onnx"),
    "PyTorch": (pytorch, "torch"),
    "OpenCV": (opencv, "cv2"),
}
IMAGE_PEERS = {name: peer for name, (peer, *modules) in _NEEDS.items() if all(map(find_spec, modules))}
PEERS = {name: peer for name, peer in IMAGE_PEERS.items() if peer is not opencv}
