"""Three libraries that run ONNX models, as kernels for `normserve check`. Each case becomes a model of one node."""

import os
import sys

import numpy as np
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO uses a stub that sends nothing.


class Runner:
    def run(self, model, x):
        raise NotImplementedError

    def _node(self, operator, opset, x, *parameters, **attributes):
        weights = [numpy_helper.from_array(value, f"p{index}") for index, value in enumerate(parameters)]
        node = helper.make_node(operator, ["x", *(weight.name for weight in weights)], ["y"], **attributes)
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        ends = [[helper.make_tensor_value_info(name, kind, x.shape)] for name in "xy"]
        graph = helper.make_graph([node], "case", *ends, weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
        return self.run(model.SerializeToString(), x)

    def layer_normalization(self, input, gamma, beta, epsilon):
        return self._node("LayerNormalization", 17, input, gamma, beta, epsilon=epsilon)

    def rms_normalization(self, input, gamma, epsilon):
        return self._node("RMSNormalization", 23, input, gamma, epsilon=epsilon)

    def batch_normalization(self, input, mean, var, gamma, beta, epsilon):
        return self._node("BatchNormalization", 15, input, gamma, beta, mean, var, epsilon=epsilon)

    def instance_normalization(self, input, gamma, beta, epsilon):
        return self._node("InstanceNormalization", 17, input, gamma, beta, epsilon=epsilon)

    def group_normalization(self, input, gamma, beta, epsilon, groups):
        return self._node("GroupNormalization", 21, input, gamma, beta, epsilon=epsilon, num_groups=groups)

    def local_response_normalization(self, input, size, alpha, beta, kappa):
        return self._node("LRN", 13, input, size=size, alpha=alpha, beta=beta, bias=kappa)

    def l2_normalization(self, input):
        """ONNX defines it with no epsilon, so it is checked with epsilon 0."""
        return self._node("LpNormalization", 17, input, p=2, axis=1)


class OnnxRuntime(Runner):
    def run(self, model, x):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, {"x": x})[0]


class OpenVino(Runner):
    core = None

    def run(self, model, x):
        import openvino

        self.core = self.core or openvino.Core()
        # On a processor with bfloat16 it would otherwise compute in that.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        return self.core.compile_model(self.core.read_model(model), "CPU", settings)(x)[0]


class OpenCv(Runner):
    def run(self, model, x):
        import cv2

        net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))
        net.setInput(x)
        return net.forward()

    def image_normalization(self, input, mean, std, rescale):
        """From uint8 NHWC to float32 NCHW."""
        import cv2

        if len(mean) == 2:
            raise NotImplementedError("OpenCV takes 1, 3 or 4 channels")
        scales, centres = ((*map(float, each), 0, 0, 0)[:4] for each in (rescale / std, mean / rescale))
        parameters = cv2.dnn.Image2BlobParams(scales, mean=centres)
        return cv2.dnn.blobFromImagesWithParams(list(input), parameters)


onnxruntime, openvino, opencv = OnnxRuntime(), OpenVino(), OpenCv()
