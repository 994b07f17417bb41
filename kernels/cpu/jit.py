"""Turns LLVM IR into a function in this process, with llvmlite.

The IR arrives vectorised, with invariants hoisted and repeats shared, so only LLVM's code generator runs.
Numba's own pipeline would optimise it three more times, and never unloads code.
"""

from __future__ import annotations

import itertools
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from twinfer.kernels import cache as disk
from twinfer.kernels.backend import BackendError
from twinfer.kernels.cpu.target import Target

ENTRY = "kernel"
_library_numbers = itertools.count()


class MachineCode:
    """The machine code stays loaded until this object is dropped."""

    def __init__(self, source: str, target: Target) -> None:
        try:
            builder = llvm.JITLibraryBuilder().add_object_img(_object_code(source, target)).add_current_process()
            self._library = builder.export_symbol(ENTRY).link(_linker(), f"twinfer{next(_library_numbers)}")
        except RuntimeError as error:
            raise BackendError(f"LLVM could not build a kernel: {error}") from error
        self.address: int = self._library[ENTRY]


def _object_code(source: str, target: Target) -> bytes:
    key = disk.key(source, llvmlite.__version__, llvm.llvm_version_info, target)
    code = disk.fetch("cpu", key)
    if code is None:
        machine = _machine(target)
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            module.verify()
            code = machine.emit_object(module)
        disk.keep("cpu", key, code)
    return code


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> llvm.LLJIT:
    # JITLink keeps an object's sections together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True)
