"""Reads a plan file, as the `--plans` folder and `normserve run` take it. Its paths are relative to the file."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from normserve.codecs import json
from normserve.codecs.limits import TensorLimits
from normserve.codecs.tensor_files import with_file_data
from normserve.engine.requests.schema import RequestOptions, Text, parse
from normserve.errors import Invalid, Malformed
from normserve.models.checkpoint.local_tensors import LocalTensors
from normserve.models.fold.preprocessor_config import looks_like_config
from normserve.models.plans.job import ConfigureOptions, ModelNorms, read_model


class _ModelFields(RequestOptions):
    model: Text
    sample: Text | None = None


class PlanFile:
    """A parsed plan file.

    The file holds a configure request with `operator`, a graph, `{"model": FILE}`, or a preprocessor config.
    """

    def __init__(self, path: Path, text: bytes, limits: TensorLimits) -> None:
        try:
            fields = json.parse(text, limits)
        except Malformed as error:
            raise Malformed(error.detail.replace("The body", "it")) from None
        if not isinstance(fields, dict):
            raise Invalid('it must hold a JSON object: a configure body with operator, a graph, or {"model": FILE}')
        if not fields.keys() & {"operator", "nodes", "model"} and looks_like_config(fields):
            fields = {"model": path.name}
        self.path, self.fields = path, fields
        self.model = parse(_ModelFields, fields) if "model" in fields else None

    def model_files(self) -> list[Path]:
        """The model and its sample, if this file names them."""
        names: Iterable[str | None] = (self.model.model, self.model.sample) if self.model else ()
        return [self.path.parent / Path(name).expanduser() for name in names if name is not None]

    def request(self, tensors: LocalTensors) -> dict[str, Any]:
        """The request's fields, with the data read in for each tensor that is given by `file` and `key`.

        This is only for a plan file that does not name a model.
        """
        return with_file_data(self.fields, partial(tensors.read, folder=self.path.parent))

    def norms(self, prefix: str) -> ModelNorms:
        """The norms of the model that the file names."""
        assert self.model is not None
        model, *samples = self.model_files()
        return read_model(
            model, ConfigureOptions.parse({"prefix": prefix, "device": self.model.device, "sample": samples})
        )
