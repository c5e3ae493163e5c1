"""The routes under /v1/models/. Each runs one job, and repeats the main fields of its report as headers."""

from normserve.api.http.routing import Routes
from normserve.api.v1.models.configure import add_configure
from normserve.api.v1.models.runner import add_job
from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.fold import FOLD

routes = Routes()

add_configure(routes)
add_job(
    routes,
    FOLD,
    summary="Fold batch normalization out of a model file",
    description="Folds every batch norm, and every chain of Mul and Add that stands for one, where that is exact. It "
    "says why any of them is kept, and checks the result. It can also bake the input's normalization in.",
    model="An ONNX model in one file, or a safetensors checkpoint.",
    headers=("passed", "folded", "kept", "verified", "max_error"),
)
add_job(
    routes,
    INSPECT,
    summary="Find the norms that go wrong in float16",
    description="Lists every normalization, as an operator or spelled out in nodes, and says which overflow or "
    "underflow on hardware that computes in float16 alone. Give a real sample: made-up inputs miss most overflows.",
    model="An ONNX model in one file, in float32 or float16.",
    headers=("passed", "float16_error"),
)
add_job(
    routes,
    REPAIR,
    summary="Repair the norms that go wrong in float16",
    description="Rewrites each norm that is not safe, so that it is right in float16 on any input and the same in "
    "float32. It checks the new model in both.",
    model="An ONNX model in one file, in float32 or float16.",
    headers=("passed", "float16_error", "float16_error_after", "float32_error"),
)
