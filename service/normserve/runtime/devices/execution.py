"""One attempt to run a schedule on a device: upload, launch, download."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from normserve.backends.base import Buffer, Device, Launch
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Output, Schedule
from normserve.tensors import raw_bytes


@dataclass
class Job:
    plan: Plan
    schedule: Schedule
    inputs: Mapping[str, np.ndarray]
    """A run may overwrite those that are writeable."""
    input_overwritten: bool = False
    """Whether that has begun, so that the job cannot be tried again."""

    def compute_on_host(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray | None]]:
        """Every value that no kernel computes, and by node the coefficients that depend on this run's inputs."""
        values, coefficients = {**self.schedule.graph.constants, **self.inputs}, {}
        self.schedule.compute_on_host(values)
        for step in self.schedule.steps:
            if step.node.name not in self.plan.constant_coefficients:
                coefficients[step.node.name] = self.plan.coefficients(step.node, values)
        return values, coefficients


def _release(buffers: dict[str, Buffer]) -> None:
    while buffers:
        buffers.popitem()[1].release()


class Resident:
    """A plan's constants on a device. They are released with the last reference, which a running job also holds."""

    def __init__(self) -> None:
        self.buffers: dict[str, Buffer] = {}
        weakref.finalize(self, _release, self.buffers).atexit = False


@dataclass
class Execution:
    job: Job
    device: Device
    shares_memory: bool
    memory: Memory
    resident: Resident
    values: dict[str, np.ndarray]
    """The arrays on the host. If the device shares the host's memory, results join them as they are computed."""

    def __post_init__(self) -> None:
        self._owned: dict[str, Buffer] = {}
        self._coefficients: list[Buffer | None] = []

    def upload(self, derived: Mapping[str, np.ndarray | None]) -> None:
        schedule = self.job.schedule
        for value in schedule.uploads:
            self._place(value, self.values[value], constant=value in schedule.graph.constants)
        for step in schedule.steps:
            constant = (name := step.node.name) not in derived
            array = self.job.plan.constant_coefficients[name] if constant else derived[name]
            buffer = None if array is None else self._place(f"coefficients of {name}", array, constant=constant)
            self._coefficients.append(buffer)

    def launch(self, launches: list[Launch], before_overwriting: Callable[[Job], None]) -> None:
        owned, schedule = self._owned, self.job.schedule
        for step, launch, coefficients in zip(schedule.steps, launches, self._coefficients, strict=True):
            inputs = [owned.get(value) or self.resident.buffers[value] for value in step.node.streamed]
            if coefficients:
                inputs.append(coefficients)
            outputs = []
            for output in step.outputs:
                owned[output.value] = buffer = self._output_buffer(output, before_overwriting)
                outputs.append(buffer)
            launch(inputs, outputs)
            for value in step.frees:
                if value not in schedule.kept:
                    self.values.pop(value, None)
                if value in owned:
                    owned.pop(value).release()
        self.device.finish()

    def download(self) -> dict[str, np.ndarray]:
        schedule, values = self.job.schedule, self.values
        for value in schedule.downloads:
            tensor = schedule.graph.descriptors[value]
            if not self.shares_memory:
                values[value] = self.memory.lease(tensor.nbytes, self.device.pin)
                self._owned[value].read(values[value])
            if (array := values[value]).dtype != tensor.dtype.numpy or array.shape != tensor.shape:
                values[value] = raw_bytes(array).view(tensor.dtype.numpy).reshape(tensor.shape)
        return {value: values[value] for value in schedule.kept}

    def close(self) -> None:
        _release(self._owned)

    def _output_buffer(self, output: Output, before_overwriting: Callable[[Job], None]) -> Buffer:
        value, nbytes, source = output
        if not self.shares_memory:
            return self.device.allocate(nbytes) if source is None else self._owned.pop(source)
        if source is not None and self.values[source].flags.writeable:
            before_overwriting(self.job)
            self.values[value] = self.values[source]
            return self._owned.pop(source)
        self.values[value] = self.memory.lease(nbytes)
        return self._buffer_of(self.values[value])

    def _place(self, key: str, array: np.ndarray, *, constant: bool) -> Buffer:
        home = self.resident.buffers if constant else self._owned
        if key not in home:
            home[key] = self._buffer_of(array)
        return home[key]

    def _buffer_of(self, array: np.ndarray) -> Buffer:
        host = raw_bytes(array)
        if (buffer := self.device.borrow(host)) is None:
            buffer = self.device.allocate(host.nbytes)
            try:
                buffer.write(host)
            except BaseException:
                buffer.release()
                raise
        return buffer
