"""The routes under /v1/models/. Each is a job, and the headers that sum its report up."""

from normserve.api.http.routing import Routes
from normserve.api.v1.models.runner import add_job
from normserve.models.fold import FOLD

routes = Routes()

add_job(
    routes,
    FOLD,
    summary="Fold batch normalization out of a model file",
    description="Folds every batch norm, and every chain of Mul and Add that stands for one, where that is exact. It "
    "says why each of the others stays, and checks the result. It can also bake the input's normalization in.",
    model="An ONNX model in one file, or a safetensors checkpoint.",
    headers=("folded", "kept", "verified", "max_error"),
)
