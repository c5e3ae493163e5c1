"""The server's settings.

Each one is a `NORMSERVE_*` environment variable and a flag of `normserve serve`. The API keys have no flag, because
other users of the machine can read a command line.
"""

import ipaddress
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from normserve.codecs.limits import TensorLimits
from normserve.engine.settings import (
    PROCESS_BYTES,
    EngineSettings,
    LowerWords,
    Size,
    Words,
    default_budget,
    lower_case,
    setting,
    split_list,
)
from normserve.runtime.host import memory_limit

MAX_WORKERS = 128


def _without_brackets(host: object) -> object:
    """Accept an IPv6 address as it is written in a URL, such as [::1]."""
    return host.strip().removeprefix("[").removesuffix("]") if isinstance(host, str) else host


def is_loopback(name: str) -> bool:
    """Whether a host name or an IP address always means this machine."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rstrip(".") == "localhost" or name.endswith(".localhost")


class Settings(BaseSettings, EngineSettings):
    """The engine's settings, and those of HTTP. A field's description is the help text of its flag."""

    model_config = SettingsConfigDict(env_prefix="NORMSERVE_", env_ignore_empty=True, hide_input_in_errors=True)

    host: Annotated[str, BeforeValidator(_without_brackets)] = setting(
        "127.0.0.1", "The address to listen on; :: is every address, IPv4 and IPv6."
    )
    port: Annotated[int, Field(ge=0, lt=2**16)] = setting(8000, "The port to listen on; 0 picks a free one.")
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = setting(
        1, "The number of worker processes, or auto for as many as the CPU and memory limits allow."
    )
    store: str = setting(
        lambda: str(platformdirs.user_data_path("normserve") / "plans"),
        "A folder or s3://bucket/prefix for plans; by default in the user's data directory.",
    )

    api_keys: Words = Field(default=[], repr=False)
    api_keys_file: Path | None = setting(
        None, "A file of API keys, one on each line. NORMSERVE_API_KEYS may list them too."
    )
    allowed_origins: LowerWords = setting(
        "", "Origins of web pages that may call the server, such as https://app.example."
    )
    allowed_hosts: LowerWords = setting(
        "", "More names to accept in the Host header, such as norm.example or *.example; * accepts every name."
    )
    allowed_targets: LowerWords = setting(
        "", "The targets that inspect and repair may run an uploaded model on, such as webgpu. By default none."
    )
    shared_memory: bool = setting(False, "Serve the system shared memory extension of /v2.")

    max_header_bytes: Size = setting("64KiB", "The largest size of a request's line and headers.")
    max_body_bytes: Size = setting("256MiB", "The largest size of a binary or multipart body.")
    max_json_bytes: Size = setting("32MiB", "The largest size of the JSON in a request or a reply.")
    max_json_values: PositiveInt = setting(4_000_000, "The most values that the JSON of a request or a reply may have.")
    max_json_lists: PositiveInt = setting(
        1_000_000, "The most lists and objects that the JSON of a request or a reply may have."
    )
    max_model_bytes: Size = setting("2GiB", "The largest size of a model that is uploaded to fold, inspect or repair.")

    fold_seconds: PositiveFloat = setting(600, "The time limit of a fold, inspect or repair request.")
    stall_seconds: PositiveFloat = setting(10, "How long an upload or a reply may stall before it is cut off.")
    keep_alive_seconds: PositiveFloat = setting(
        75, "How long an idle connection stays open. Set it above the load balancer's idle timeout."
    )
    drain_seconds: Annotated[float, Field(ge=0)] = setting(25, "After SIGTERM, how long requests have to finish.")
    drain_delay_seconds: Annotated[float, Field(ge=0)] = setting(
        1, "After SIGTERM, how long new requests are still served, so that a load balancer has time to notice."
    )
    log_format: Annotated[Literal["text", "json"], BeforeValidator(lower_case)] = setting(
        "text", "The format of log lines: text or json."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lower_case)] = setting(
        "info", "debug, info, warning or error. At warning and error, requests are not logged."
    )

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        """Use the default port if Kubernetes has set NORMSERVE_PORT to a tcp:// URL.

        Kubernetes does that in every pod of a namespace that has a Service called normserve.
        """
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @field_validator("workers", mode="before")
    @classmethod
    def _choose_workers(cls, value: object, info: ValidationInfo) -> object:
        """Turn `auto` into one worker for each CPU thread, or fewer if the memory limit requires it."""
        if (word := lower_case(value)) != "auto":
            if isinstance(word, str) and not word.lstrip("+-").isdigit():
                raise ValueError("give a whole number, or auto")
            return value
        threads, budget = info.data.get("threads", 1), info.data.get("memory_budget", 0)
        # The plan cache takes 25% on top of the memory budget. What is left must hold the worker processes.
        room = min(memory_limit() - 1.25 * budget, MAX_WORKERS * PROCESS_BYTES)
        return max(1, min(threads, int(room // PROCESS_BYTES))) if sys.platform == "linux" else 1

    @model_validator(mode="after")
    def _fit_budget_to_workers(self) -> "Settings":
        if self.workers > 1 and sys.platform != "linux":
            raise ValueError("more than one worker needs Linux")
        if "memory_budget" not in self.model_fields_set:
            self.memory_budget = ByteSize(default_budget(self.workers))
        return self

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/]+/?", origin) for origin in origins):
            raise ValueError("an origin is a scheme and a host, such as https://app.example, or *")
        return [origin.rstrip("/") for origin in origins]

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        """Checks the allowed hosts. A URL is reduced to its host, and a name's final dot is dropped."""
        hosts = [re.sub(r"^https?://|\.?/?$", "", host) for host in hosts]
        if not all(re.fullmatch(r"\*|(\*\.)?[\w.:%\[\]-]+", host, re.ASCII) for host in hosts):
            raise ValueError("list names such as norm.example or *.example, in ASCII and separated by commas, or *")
        return hosts

    @model_validator(mode="after")
    def _read_keys(self) -> "Settings":
        if "api_keys" in self.model_fields_set and not self.api_keys and not self.api_keys_file:
            raise ValueError("NORMSERVE_API_KEYS is set but holds no key, which would leave the server open")
        if self.api_keys_file:
            try:
                keys: Any = split_list(self.api_keys_file.read_text("utf-8-sig"))
            except (OSError, UnicodeError) as error:
                raise ValueError(f"the file of API keys cannot be read as UTF-8 text: {error}") from None
            if not keys:
                raise ValueError(f"{self.api_keys_file} holds no key, which would leave the server open")
            self.api_keys = [*self.api_keys, *keys]
        return self

    def tensor_limits(self) -> TensorLimits:
        return TensorLimits(
            max_rank=self.max_rank,
            max_json_bytes=self.max_json_bytes,
            max_json_values=self.max_json_values,
            max_json_lists=self.max_json_lists,
        )
