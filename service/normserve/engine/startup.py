"""Starts an engine: waits for a device, and configures the plans that are declared in the `--plans` folder."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path

from normserve.codecs import json
from normserve.engine.context import Context
from normserve.engine.lifecycle import Engine
from normserve.engine.planning import Proposal
from normserve.engine.requests.schema import operator_named
from normserve.engine.settings import DeclaredFiles, read_declared
from normserve.errors import Invalid, NormserveError, Unavailable
from normserve.runtime.memory import Memory

DeclareTurn = Callable[[], AbstractAsyncContextManager[bool]]
"""Waits until no other worker is declaring plans. Its value is False if another worker has already stored them."""


async def start(
    engine: Engine, declared: DeclaredFiles | None = None, turn: DeclareTurn = lambda: nullcontext(True)
) -> None:
    """Returns when the engine is ready.

    If `declared` is given, it is used in place of reading the folder `settings.plans`. It is emptied, so that the
    files' text does not stay in memory.
    """
    await engine.pool.settled("auto")
    if not engine.pool.devices:
        raise Unavailable("No device: " + "; ".join(f"{name}: {why}" for name, why in engine.pool.absent.items()))
    if declared is None:
        declared = await engine.threads.bulk.run(partial(read_declared, engine.settings.plans))
    if declared:
        await _declare_plans(engine, declared, turn)
    engine.registry.declared_plans_ready.set()


def _read_proposal(engine: Engine, file: Path, text: bytes) -> Proposal:
    fields = json.parse(text, engine.limits)
    if not isinstance(fields, dict):
        raise Invalid("it must hold a JSON object: a configure body with operator, or a graph")
    if fields.get("name") not in (None, file.stem):
        raise Invalid("its name differs from the file's; leave name out")
    kind = None if "nodes" in fields else operator_named(fields.get("operator"), "operator")
    # It has an unlimited budget of its own, so that requests that arrive during startup cannot make it fail.
    context = Context(Memory(sys.maxsize), math.inf)
    return engine.planner.propose(context, kind, fields | {"name": file.stem}, {})


async def _declare_plans(engine: Engine, declared: DeclaredFiles, turn: DeclareTurn) -> None:
    """Checks and compiles every declared plan, and stores them only if all are valid."""
    plans = {}
    try:
        for file in list(declared):
            proposal = await engine.threads.heavy.run(partial(_read_proposal, engine, file, declared.pop(file)))
            plans[file] = await engine.compile(proposal)
        async with turn() as must_declare:
            for file, plan in plans.items():
                if must_declare:
                    await engine.registry.declare(plan, file.stem)
                else:  # A client may have changed the plan since it was stored, so cache what the store has now.
                    engine.registry.preload(file.stem, plan.nbytes)
    except NormserveError as error:
        details = "; ".join(problem.message for problem in error.problems) or error.detail
        raise Invalid(f"{file}: {details}") from None
