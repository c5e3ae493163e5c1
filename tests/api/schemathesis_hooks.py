"""Hooks that the schemathesis command loads for test_schemathesis.py."""

import os

import httpx
import schemathesis

from normserve.api import examples
from normserve.operators import OPERATORS

schemathesis.serializer.alias("application/zip", "application/octet-stream")


@schemathesis.hook
def before_call(context, case, kwargs):
    """The server opens no shared memory object but the test's own."""
    if case.path.endswith("/register") and isinstance(case.body, dict) and isinstance(case.body.get("key"), str):
        case.body["key"] = os.environ["SHARED_MEMORY_KEY"]


@schemathesis.hook
def after_call(context, case, response):
    """Without their plan, the examples of the routes that come later would only ever see 404."""
    if case.method == "DELETE" and response.status_code == 204:
        configure_example(case.operation.schema.get_base_url())


def configure_example(url):
    body = examples.configuration(OPERATORS["batch_normalization"])
    route = f"{url.rstrip('/')}/v1/operators/batch_normalization/configure"
    httpx.post(route, json=body, trust_env=False, timeout=120).raise_for_status()
