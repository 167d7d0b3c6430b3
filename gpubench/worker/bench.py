"""An impl bound to a ring of buffers: what is launched, and where its results are found."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from gpubench.backends.base import (
    Array,
    ArrayBackend,
    Batch,
    Call,
    CompileError,
    Kernel,
    KernelBackend,
    Source,
    Span,
)
from gpubench.errors import InputError
from gpubench.ops.declaring import Calling
from gpubench.ops.dtypes import is_float
from gpubench.ops.expect import by_output, fitted
from gpubench.ops.impls import FunctionImpl, KernelImpl, Scratch
from gpubench.ops.launches import Argument, scratch_of, steps_of
from gpubench.ops.problem import Arrays, Operand
from gpubench.worker.porter import same_bytes
from gpubench.worker.ring import Ring


class Compiler:
    """Compiles each source once, and refuses a bad one once."""

    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._done: dict[object, Kernel | str] = {}

    def compile(self, source: Source) -> Kernel:
        key = (source.parts, source.entry, source.dtype, repr(source.defines))
        if key not in self._done:
            try:
                self._done[key] = self._backend.compile(source)
            except CompileError as error:
                self._done[key] = str(error)
        if isinstance(outcome := self._done[key], str):
            raise CompileError(outcome)
        return outcome


class Bench:
    kernels: Sequence[Kernel] = ()

    def __init__(self, ring: Ring) -> None:
        self.ring, self.problem, self.backend = ring, ring.problem, ring.porter.backend
        self.sets = ring.size.sets
        self.most_repeats = 1 if ring.size.evict_bytes else self.backend.limits.batch_calls
        self.replayed = False
        self._calls: dict[int, Sequence[Call]] = {}

    def _bind(self, index: int) -> Sequence[Call]:
        raise NotImplementedError

    @property
    def returns_results(self) -> bool:
        """Whether the outputs are in memory of the impl's own choosing."""
        return False

    def calls(self, index: int) -> Sequence[Call]:
        if index not in self._calls:
            self._calls[index] = self._bind(index)
        return self._calls[index]

    def run_once(self, repeats: int = 1) -> None:
        self.backend.run([*self.calls(0)] * repeats)
        self.backend.wait()

    def reset(self) -> None:
        self.ring.restore()
        self.ring.poison()
        self.backend.wait()

    def before_batch(self) -> None:
        if self.problem.updated or self.ring.size.evict_bytes:
            self.ring.restore()
            self.ring.evict()
            self.backend.wait()

    def before_sampling(self, batch: Batch) -> None:
        self.replayed = batch.replayed
        self.backend.wait()  # work left on another stream would overwrite the poison
        self.reset()

    def outputs(self) -> Arrays:
        """What the first set holds."""
        return {output.name: self._read(output) for output in self.problem.outputs}

    def holds(self, arrays: Arrays) -> bool:
        return all(self._holds(output, arrays[output.name]) for output in self.problem.outputs)

    def changed_input(self, inputs: Arrays) -> tuple[Operand, Array] | None:
        for operand in self.problem.inputs:
            span = self.ring.span(operand, 0)
            if not operand.written and not self.ring.porter.holds(span, inputs[operand.name]):
                return operand, self.ring.porter.download(span, operand)
        return None

    def keep_finite(self, most: int) -> None:
        """Bound a batch's repeats so that an update in place never overflows."""
        updated = [item for item in self.problem.updated if is_float(item.dtype)]
        if updated:
            self.most_repeats = min(self.most_repeats, most)
        while updated and self.most_repeats > 1:
            self.reset()
            self.run_once(self.most_repeats)
            if all(np.isfinite(self._read(operand)).all() for operand in updated):
                return
            self.most_repeats = max(1, self.most_repeats // 4)

    def _read(self, output: Operand) -> Array:
        return self.ring.porter.download(self.ring.span(output, 0), output)

    def _holds(self, output: Operand, array: Array) -> bool:
        return self.ring.porter.holds(self.ring.span(output, 0), array)


class KernelBench(Bench):
    def __init__(self, ring: Ring, impl: KernelImpl, compiler: Compiler) -> None:
        super().__init__(ring)
        self._steps = steps_of(self.problem, impl, self.backend.limits)
        self.kernels = [compiler.compile(step.source) for step in self._steps]
        self._operands = {operand.name: operand for operand in self.problem.operands}
        self._scratch = {name: ring.alloc(size) for name, size in scratch_of(self._steps).items()}
        for span in self._scratch.values():
            self.backend.clear(span)

    def _bind(self, index: int) -> Sequence[Call]:
        bind = cast(KernelBackend, self.backend).bind
        return [
            bind(kernel, step.groups, step.group, [self._value(arg, index) for arg in step.args])
            for kernel, step in zip(self.kernels, self._steps, strict=True)
        ]

    def _value(self, arg: Argument, index: int) -> Span | np.generic:
        if isinstance(arg, str):
            return self.ring.span(self._operands[arg], index)
        return self._scratch[arg.name] if isinstance(arg, Scratch) else arg


class FunctionBench(Bench):
    def __init__(self, ring: Ring, impl: FunctionImpl) -> None:
        super().__init__(ring)
        self._arrays = cast(ArrayBackend, self.backend)
        self._arrays.import_library(impl.arrays)
        self._impl = impl
        problem = self.problem
        params = problem.scalars | {name: problem.settings[name] for name in impl.params}
        names = [operand.name for operand in problem.operands]
        self._calling = Calling(impl.function, names, len(problem.inputs), params, problem.dtype)
        self._returned: dict[int, Any] = {}

    def _bind(self, index: int) -> Sequence[Call]:
        views = {
            item.name: self._arrays.view(
                self.ring.span(item, index), item.shape, item.dtype, self._impl.arrays
            )
            for item in self.problem.operands
        }
        function, returned = self._calling.bound(views), self._returned

        def call() -> None:
            returned[index] = function()  # kept, so that each set has its own result's memory

        return [call]

    @property
    def returns_results(self) -> bool:
        return bool(self._results())

    def reset(self) -> None:
        """Poison a returned array too: that exposes a cached result, or a view of an input."""
        for array in self._results().values():
            _poison(array)
        super().reset()

    def _results(self) -> dict[str, Any]:
        returned = self._returned.get(0)
        first = returned[0] if isinstance(returned, tuple | list) and returned else returned
        is_result = isinstance(first, Mapping | int | float) or hasattr(first, "dtype")
        return by_output(self.problem, returned, "callable") if is_result else {}

    def _read(self, output: Operand) -> Array:
        results = self._results()
        if not results:
            return super()._read(output)
        result = results[output.name]
        plain = type(result) in (int, float)
        array = np.array(result, output.dtype) if plain else self._arrays.to_host(result)
        if array.dtype != output.dtype:
            raise InputError(
                f"{self.problem.op.name}'s callable returned {output.name} as {array.dtype}, and "
                f"the case is timed as {output.dtype}. Convert it, or declare it with types=."
            )
        return fitted(self.problem, output, array, "callable")

    def _holds(self, output: Operand, array: Array) -> bool:
        if self.returns_results:
            return same_bytes(self._read(output), array)
        return super()._holds(output, array)


def _poison(array: Any) -> None:
    # NumPy's scalars and read-only views cannot be written, nor can an expanded tensor.
    with suppress(TypeError, ValueError, RuntimeError):
        array[...] = math.nan if "float" in str(getattr(array, "dtype", "")) else 127
