"""The settings that an engine needs, whether it serves HTTP or runs in the caller's process."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from pydantic_settings import NoDecode

from normserve.backends import BACKENDS
from normserve.codecs.limits import TensorLimits
from normserve.errors import Invalid
from normserve.runtime.host import memory_limit, usable_processors

VERSION = version("normserve")
_MIB = 2**20
PROCESS_BYTES = 384 * _MIB
"""The memory that one process takes outside the memory budget, with its drivers loaded."""


def split_list(value: object) -> object:
    return [word.strip() for word in re.split(r"[,\r\n]", value) if word.strip()] if isinstance(value, str) else value


def lower_case(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(lower_case, value))
    return value.strip().lower() if isinstance(value, str) else value


def default_budget(processes: int = 1) -> int:
    # The remaining 40% is for the plan cache, and for freed memory that the allocator keeps.
    return int(min(2048 * _MIB, max(64 * _MIB, (memory_limit() - processes * PROCESS_BYTES) * 0.6)))


Words = Annotated[list[str], NoDecode, BeforeValidator(split_list)]
LowerWords = Annotated[Words, BeforeValidator(lower_case)]
Size = Annotated[ByteSize, Field(gt=0)]


def setting(default: object, description: str) -> Any:
    """A settings field with its help text. A callable `default` is called to compute the default."""
    if callable(default):
        return Field(default_factory=default, description=description)
    return Field(default, description=description)


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True, hide_input_in_errors=True)

    store: Annotated[str | None, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)] = None
    """The folder or s3://bucket/prefix where plans are stored. With None they are kept in memory."""
    plans: Path | None = setting(None, "A folder of NAME.json files, each configured as a plan at startup.")
    read_only: bool = setting(False, "Refuse changes to plans.")
    backends: LowerWords = setting(",".join(BACKENDS), "The back ends to look for.")
    threads: PositiveInt = setting(
        usable_processors, "CPU threads. The default follows the CPU affinity and cgroup quota."
    )

    memory_budget: Size = setting(
        default_budget,
        "Memory for all requests together. The default is 2GiB, or less if the machine or cgroup is small.",
    )
    max_queue_bytes: Size = setting("1GiB", "The most input data that may be queued for one device.")
    max_rank: Annotated[int, Field(ge=1, le=32)] = setting(6, "The limit on a tensor's rank.")
    max_nodes: PositiveInt = setting(1024, "The limit on a graph's nodes.")
    max_plans: PositiveInt = setting(10_000, "The limit on stored plans.")
    request_seconds: PositiveFloat = setting(30, "A request's deadline, from its first byte.")

    @field_validator("backends")
    @classmethod
    def _known_backends(cls, names: list[str]) -> list[str]:
        if not names or not set(names) <= set(BACKENDS):
            raise ValueError(f"list one or more of {', '.join(BACKENDS)}")
        return names

    def tensor_limits(self) -> TensorLimits:
        return TensorLimits(max_rank=self.max_rank)

    def limits(self) -> dict[str, float]:
        """The settings that limit a request, as /v1/info reports them."""
        sizes = [name for name in type(self).model_fields if name.startswith("max_")]
        return self.model_dump(include={*sizes, "memory_budget", "request_seconds", "fold_seconds", "stall_seconds"})


DeclaredFiles = dict[Path, bytes]


def read_declared(folder: Path | None) -> DeclaredFiles:
    """Returns the contents of each NAME.json in the `--plans` folder.

    It is in this module because the supervisor of several workers calls it too, and must not import the engine.
    """
    try:
        # Kubernetes puts hidden entries of its own in a ConfigMap's folder.
        visible = sorted(file for file in folder.iterdir() if not file.name.startswith(".")) if folder else []
        plans = (file for file in visible if file.suffix.lower() == ".json")
        # The index of a sharded checkpoint may lie beside the plans that take tensors from it.
        return {file: file.read_bytes() for file in plans if not file.name.endswith(".safetensors.index.json")}
    except OSError as error:
        raise Invalid(f"{error.filename or folder}: {error.strerror}") from None
