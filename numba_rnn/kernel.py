"""Write kernels as for `numba.cuda`, run them with or without a GPU, and make ops of them. See docs/kernels.md."""

from ._core.checks import Spec
from ._cuda.language import SharedMemory, unrolled
from ._cuda.language.activations import sigmoid, softplus
from ._cuda.language.emulated import KernelError
from ._cuda.language.matrix import BFLOAT16, FLOAT16, TF32, mma, pack
from ._cuda.language.primitives import exp, exp2, load, load_run, log, shuffle, store, store_run, unpack
from ._kernel import jit as _jit
from ._kernel.declare import op
from ._kernel.tiles import tiles

cuda = _jit.Cuda()

__all__ = [
    "BFLOAT16", "FLOAT16", "TF32", "KernelError", "SharedMemory", "Spec", "cuda", "exp", "exp2", "load", "load_run",
    "log", "mma", "op", "pack", "shuffle", "sigmoid", "softplus", "store", "store_run", "tiles", "unpack", "unrolled",
]  # fmt: skip
