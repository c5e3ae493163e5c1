"""Runs a job once on one device.

The CPU works on the host's arrays where they lie (`run_on_host`). A driver's device uploads the inputs, launches the
kernels, and downloads the results (`Execution`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from normserve.backends.base import Buffer, Device, HostLaunch, Launch
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Output, Schedule
from normserve.tensors import Descriptor, address_of, raw_bytes


@dataclass(eq=False)
class Job:
    """A plan's schedule together with the inputs of one run."""

    plan: Plan
    schedule: Schedule
    inputs: Mapping[str, np.ndarray]
    """The run may overwrite any input that is writeable."""
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays that the CPU must write results to, by value name. They are contiguous. Other devices ignore them.

    A target may share memory with an input only if it is the very input that the schedule lets that value overwrite.
    """
    choose_team: Callable[[int], int] | None = None
    """Takes a launch's number of threads, and returns the `team` for `HostLaunch.at`. By default that is 0."""
    input_overwritten: bool = False
    """Whether a kernel may have started to overwrite an input. The job then cannot be retried."""

    def compute_on_host(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray | None]]:
        """Returns the values that no kernel computes, and each node's coefficients that depend on this run's inputs."""
        values, coefficients = {**self.schedule.graph.constants, **self.inputs}, {}
        self.schedule.compute_on_host(values)
        for step in self.schedule.steps:
            if step.node.name not in self.plan.constant_coefficients:
                coefficients[step.node.name] = self.plan.coefficients(step.node, values)
        return values, coefficients


def run_on_host(
    job: Job,
    launches: Sequence[HostLaunch],
    values: dict[str, np.ndarray],
    derived: Mapping[str, np.ndarray | None],
    memory: Memory,
    before_overwriting: Callable[[Job], None],
) -> dict[str, np.ndarray]:
    """Runs the job's kernels on the CPU, and returns the values in `schedule.kept`.

    `values` and `derived` are the two results of `Job.compute_on_host`.
    """
    schedule, targets, constant = job.schedule, job.targets, job.plan.constant_coefficients
    for step, launch in zip(schedule.steps, launches, strict=True):
        operands = [values[value] for value in step.node.streamed]
        name = step.node.name
        if (coefficients := derived[name] if name in derived else constant[name]) is not None:
            operands.append(coefficients)
        for value, nbytes, source in step.outputs:
            if value in targets:
                values[value] = targets[value]
            elif source is not None and values[source].flags.writeable:
                before_overwriting(job)
                values[value] = values[source]
            else:
                values[value] = memory.lease(nbytes)
            operands.append(values[value])
        team = job.choose_team(launch.threads) if job.choose_team else 0
        launch.at(team, *map(address_of, operands))
        for value in step.frees:
            if value not in schedule.kept:
                del values[value]
    for value in schedule.downloads:
        values[value] = _viewed_as(values[value], schedule.graph.descriptors[value])
    return {value: values[value] for value in schedule.kept}


def _viewed_as(array: np.ndarray, tensor: Descriptor) -> np.ndarray:
    if array.dtype == tensor.dtype.numpy and array.shape == tensor.shape:
        return array
    return raw_bytes(array).view(tensor.dtype.numpy).reshape(tensor.shape)


def _release(buffers: dict[str, Buffer]) -> None:
    while buffers:
        buffers.popitem()[1].release()


class Resident:
    """A plan's constants in a driver's memory. They live as long as this object, which a running job also holds.

    They then go back to the driver's pool. If Ctrl-C interrupts that, the remaining buffers are freed with their last
    reference, and nothing leaks.
    """

    def __init__(self) -> None:
        self.buffers: dict[str, Buffer] = {}

    def __del__(self) -> None:
        _release(self.buffers)


@dataclass
class Execution:
    """The buffers of one attempt on a driver's device. Call `upload`, `launch`, `download`, and always `close`."""

    job: Job
    device: Device
    memory: Memory
    resident: Resident
    values: dict[str, np.ndarray]
    """The arrays on the host, by value name. Results are added as they are computed."""

    def __post_init__(self) -> None:
        self._owned: dict[str, Buffer] = {}
        self._borrowed: set[str] = set()
        """The values whose host memory the device uses directly, without a copy."""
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

    def launch(self, launches: list[Launch]) -> None:
        owned, schedule = self._owned, self.job.schedule
        for step, launch, coefficients in zip(schedule.steps, launches, self._coefficients, strict=True):
            inputs = [owned.get(value) or self.resident.buffers[value] for value in step.node.streamed]
            if coefficients:
                inputs.append(coefficients)
            outputs = []
            for output in step.outputs:
                owned[output.value] = buffer = self._output_buffer(output)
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
            if value not in self._borrowed:
                self._owned[value].read(values[value])
            values[value] = _viewed_as(values[value], schedule.graph.descriptors[value])
        return {value: values[value] for value in schedule.kept}

    def close(self) -> None:
        _release(self._owned)

    def _output_buffer(self, output: Output) -> Buffer:
        """The buffer for a kernel to write: the input's own where that is allowed, and otherwise a new one."""
        value, nbytes, source = output
        device, values = self.device, self.values
        if source in self._borrowed:
            source = None  # If a driver fails, the job moves to another device, which needs the inputs intact.
        if value in self.job.schedule.downloads:
            values[value] = self.memory.lease(nbytes, device.pin)
            if buffer := self._borrow(value, values[value]):
                return buffer
        return device.allocate(nbytes) if source is None else self._owned.pop(source)

    def _place(self, key: str, array: np.ndarray, *, constant: bool) -> Buffer:
        """Returns the device's buffer for a host array. A constant is uploaded only once for each plan."""
        home = self.resident.buffers if constant else self._owned
        if key not in home:
            host = raw_bytes(array)
            home[key] = self._borrow(key, host) or self._copy(host)
        return home[key]

    def _borrow(self, key: str, host: np.ndarray) -> Buffer | None:
        if buffer := self.device.borrow(host):
            self._borrowed.add(key)
        return buffer

    def _copy(self, host: np.ndarray) -> Buffer:
        buffer = self.device.allocate(host.nbytes)
        try:
            buffer.write(host)
        except BaseException:
            buffer.release()
            raise
        return buffer
