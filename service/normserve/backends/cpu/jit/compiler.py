"""Compiles a structure to an LLVM module that runs without Numba."""

from collections.abc import Callable

import llvmlite.binding as llvm
import numba

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import ENTRY, Structure
from normserve.backends.cpu.jit import affine, image, lookup, statistics, thread_pool, window
from normserve.backends.cpu.jit.intrinsics import OPTIONS, Routine
from normserve.kernels import EpilogueFunction
from normserve.tensors import DType, Layout

_BUILDERS: dict[str, Callable[..., Routine]] = {
    "runs": affine.runs,
    "columns": affine.columns,
    "direct": window.direct,
    "staged": window.staged,
    "along": statistics.along,
    "across": statistics.across,
    "image": image.image,
    "lookup": lookup.lookup,
    "run_task": thread_pool.run_task,
    "team_member": thread_pool.team_member,
    "worker_loop": thread_pool.worker_loop,
}
_MEMBERS = {member.value: member for enumeration in (DType, EpilogueFunction, Layout) for member in enumeration}
_EXTERNAL = ("llvm.", "pow", "sched_yield", "PyThread_")


def object_code(structure: Structure) -> bytes:
    return processor.target_machine().emit_object(lower(structure))


def lower(structure: Structure) -> llvm.ModuleRef:
    name, *choices = structure
    signature, routine = _BUILDERS[name](*(_MEMBERS.get(choice, choice) for choice in choices))
    compiled = numba.cfunc(signature, **OPTIONS)(routine)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = ENTRY
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"

    # Once every function but the entry is internal, LLVM can prove that none of them raises an exception. It then
    # removes the calls into Numba that would report one.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(processor.target_machine(), llvm.create_pipeline_tuning_options()))
    if needed := [f.name for f in module.functions if f.is_declaration and not f.name.startswith(_EXTERNAL)]:
        raise RuntimeError(f"the code calls {', '.join(needed)}, which a process without Numba lacks")
    return module
