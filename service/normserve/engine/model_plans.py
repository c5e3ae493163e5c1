"""Configures the plans of a model's norms together: either all of them are stored, or none."""

import asyncio
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass

from normserve import messages
from normserve.engine.context import Context
from normserve.engine.lifecycle import Engine
from normserve.engine.planning import Proposal
from normserve.engine.requests.schema import kind_of_request
from normserve.errors import Conflict, NormserveError, Problem, StoreFull
from normserve.models.plans.job import ModelNorms, NormRequest
from normserve.runtime.plan import Plan


@dataclass
class ModelProposal:
    """The valid plans of one model, and the norms that have none."""

    plans: list[tuple[NormRequest, Proposal]]
    skipped: list[messages.SkippedNorm]


def propose_model(engine: Engine, context: Context, norms: ModelNorms) -> ModelProposal:
    """Builds the plans. A norm that breaks one of its operator's rules, such as the limit on rank, is skipped."""
    result = ModelProposal([], list(norms.skipped))
    for request in norms.requests:
        proposal = engine.planner.propose(context, kind_of_request(request.fields), request.fields, {})
        if proposal.plan:
            result.plans.append((request, proposal))
        else:
            result.skipped.append({"norm": request.norm, "reason": proposal.problems[0].message})
    return result


async def store_model(engine: Engine, context: Context, model: ModelProposal) -> tuple[messages.ModelPlans, bool]:
    """Compiles and stores the plans. Returns their descriptions, and whether any of their ids is new."""
    plans = {proposal.options.name: await engine.compile(proposal) for _, proposal in model.plans}
    replace = any(proposal.options.replace for _, proposal in model.plans)
    described: list[messages.NormPlan] = [
        {**await engine.describe(context, plan, name), "norm": request.norm, "model_tensors": request.model_tensors}
        for (name, plan), (request, _) in zip(plans.items(), model.plans, strict=True)
    ]
    new = await _check_names(engine, plans, replace)

    async def store() -> None:
        with context.reservation:
            await _store_all(engine, plans, new, replace)

    # Finish storing even if the request is cancelled, so that the store never holds only some of a model's plans.
    await asyncio.shield(store())
    return {"plans": described, "skipped": model.skipped}, bool(new)


async def _check_names(engine: Engine, plans: Mapping[str, Plan], replace: bool) -> set[str]:
    """Refuses plans whose ids are taken, or for which the store has no room. Returns the ids that are new."""
    stored = set(await engine.registry.names())
    new = plans.keys() - stored
    if not replace:
        held, taken = await engine.registry.page(sorted(stored & plans.keys()), lambda plan, name: (name, plan.digest))
        if taken := taken + [name for name, digest in held if digest != plans[name].digest]:
            advice = "holds another plan, so nothing was stored; choose another prefix, or set replace"
            raise Conflict.of(Problem("name_taken", "prefix", f"'{name}' {advice}") for name in taken)
    check_room(engine, stored, new)
    return new


def check_room(engine: Engine, stored: set[str], names: Set[str]) -> None:
    """Raises StoreFull unless a store that holds the ids `stored` has room for all of `names`."""
    if (new := len(names - stored)) and len(stored) + new > (limit := engine.settings.max_plans):
        raise StoreFull(f"The store holds {len(stored):,} plans, and {new:,} more would pass its limit of {limit:,}")


async def _store_all(engine: Engine, plans: Mapping[str, Plan], new: set[str], replace: bool) -> None:
    """Stores the plans. If the store fails, or another writer takes an id first, it undoes what it has done."""
    registry, earlier = engine.registry, dict[str, Plan | None]()
    try:
        for name, plan in plans.items():
            if replace and name not in new:
                with suppress(NormserveError):  # A damaged plan cannot be put back.
                    earlier[name] = await registry.get(name)
            if (await registry.put(plan, name, replace=replace))[1]:
                earlier[name] = None
    except NormserveError:
        for name, old in earlier.items():
            with suppress(NormserveError):
                await (registry.put(old, name, replace=True) if old else registry.delete(name))
        raise
