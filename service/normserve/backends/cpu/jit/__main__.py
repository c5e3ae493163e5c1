"""Compiles the structure given by the command's arguments, and writes its object code to standard output."""

import sys

from normserve.backends.cpu.jit.compiler import object_code

sys.stdout.buffer.write(object_code(tuple(sys.argv[1:])))
