"""What Numba compiles. Routines do their index arithmetic in plain Python, and their innermost loops are vector loops.

A builder such as `affine.runs` takes the choices of a structure, and returns a routine that has them compiled in.
"""
