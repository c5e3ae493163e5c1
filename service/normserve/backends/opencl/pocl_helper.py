"""The helper process of pocl.py. It reads pickled sources, and answers each with a binary or with an error's text."""

import os
import pickle
import sys
from contextlib import suppress

import pyopencl as cl

from normserve.backends.opencl.pocl import PLATFORM
from normserve.backends.opencl.source import ProgramSource


def main(device_name: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the driver prints must not mix with the answers.
    devices = (each for platform in cl.get_platforms() if platform.name == PLATFORM for each in platform.get_devices())
    queue = cl.CommandQueue(cl.Context([next(device for device in devices if device.name == device_name)]))
    with suppress(EOFError, BrokenPipeError):
        while True:
            source: ProgramSource = pickle.load(sys.stdin.buffer)
            answer: bytes | str
            try:
                program = source.build(queue.context)
                source.warm_up(source.kernel_of(program), queue)
                [answer] = program.binaries
            except cl.Error as error:
                answer = str(error)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main(sys.argv[1])
