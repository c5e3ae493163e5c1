"""The code that Numba compiles. A routine does its index arithmetic in plain Python, and calls vector loops.

A *builder* such as `affine.runs` takes the choices in a structure, such as the dtypes, and returns a routine in which
they are constants. In every routine, `n` is the named tuple of arguments that `abi` defines.
"""
