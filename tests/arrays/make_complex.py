"""Writes complex.npz: NumPy's elementary functions of some points, which c64 holds exactly."""

import os

import numpy as np

NAMES = """abs angle conj sign round square reciprocal sqrt exp expm1 log log1p log2 log10
sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh""".split()

# Each quadrant, and both sides of each branch cut.
parts = [-2.5, -0.25, -0.0, 0.0, 0.75, 3]
z = np.array([complex(re, im) for re in parts for im in parts if re or im])
values = {name: getattr(np, name)(z) for name in NAMES}
path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "complex.npz")
# The points are big-endian, in which each part is swapped by itself.
np.savez_compressed(path, z=z.astype(">c16"), **values)
