"""Starts an engine: waits for a device, and configures the plans that are declared in the `--plans` folder."""

import logging
import math
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path

from normserve.engine.context import Context
from normserve.engine.lifecycle import Engine
from normserve.engine.model_plans import check_room, propose_model
from normserve.engine.plan_file import PlanFile
from normserve.engine.planning import Proposal
from normserve.engine.requests.schema import kind_of_request
from normserve.engine.settings import DeclaredFiles, read_declared
from normserve.errors import Invalid, NormserveError, Unavailable, quoted
from normserve.models.checkpoint.local_tensors import LocalTensors
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan

log = logging.getLogger(__name__)

DeclareTurn = Callable[[], AbstractAsyncContextManager[bool]]
"""Returns a context manager that waits until no other worker is storing the plans of `--plans`.

The manager yields False if another worker has already stored them.
"""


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


def _read_proposals(engine: Engine, file: PlanFile) -> list[Proposal]:
    """The file's plan, or those of the model that it names."""
    name = file.path.stem
    if file.fields.get("name") not in (None, name):
        raise Invalid("its name differs from the file's; leave name out")
    # Startup gets an unlimited budget of its own, so that requests that arrive meanwhile cannot make it fail.
    context = Context(Memory(sys.maxsize), math.inf)
    if not file.model:
        with LocalTensors(engine.limits) as tensors:
            fields = file.request(tensors) | {"name": name}
        return [engine.planner.propose(context, kind_of_request(fields), fields, {})]
    model = propose_model(engine, context, file.norms(prefix=name))
    reasons = [f"the norm {quoted(each['norm'], 200)} has no plan: {each['reason']}" for each in model.skipped]
    if not model.plans:
        raise Invalid(reasons[0] if reasons else "its model has no norms")
    for reason in reasons:
        log.warning("%s: %s", file.path, reason)
    return [proposal for _, proposal in model.plans]


async def _declare_plans(engine: Engine, declared: DeclaredFiles, turn: DeclareTurn) -> None:
    """Checks and compiles every declared plan, and stores them only if all are valid."""
    files, plans = dict[Path, PlanFile](), dict[str, tuple[Path, Plan]]()
    try:
        for path in list(declared):
            files[path] = await engine.threads.heavy.run(partial(PlanFile, path, declared.pop(path), engine.limits))
        # If one file names a preprocessor config as its model, the plan takes that file's name. The config itself is
        # then skipped, so that it does not become a second plan.
        named = {model.resolve() for file in files.values() for model in file.model_files() if model != file.path}
        for path in [path for path in files if path.resolve() not in named]:
            for proposal in await engine.threads.heavy.run(partial(_read_proposals, engine, files.pop(path))):
                if (name := proposal.options.name) in plans:
                    raise Invalid(f"it gives the plan '{name}', and so does {plans[name][0].name}; rename one")
                plans[name] = path, await engine.compile(proposal)
        async with turn() as must_declare:
            if must_declare and not engine.settings.read_only:
                check_room(engine, await engine.registry.stored_names(), plans.keys())
            for name, (path, plan) in plans.items():  # noqa: B007 (an error names the path)
                if must_declare:
                    await engine.registry.declare(plan, name)
                else:  # A client may have changed the plan since it was stored, so cache what the store has now.
                    engine.registry.preload(name, plan.nbytes)
    except NormserveError as error:
        details = "; ".join(problem.message for problem in error.problems) or error.detail
        raise Invalid(f"{path}: {details}") from None
