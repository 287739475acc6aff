"""Static types for kernel code. Numba ignores them and compiles the `jit_kernel` signature."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
UInt8Array = NDArray[np.uint8]
UInt64Array = NDArray[np.uint64]


class Pointer[T](Protocol):
    """A raw pointer, indexed without bounds checks or negative-index wraparound."""

    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T, /) -> None: ...


FloatPointer = Pointer[np.float32]
IntPointer = Pointer[int]


class Vector(Protocol):
    """A SIMD vector of float32 lanes, with lane-wise arithmetic."""

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...
    def __truediv__(self, other: Self, /) -> Self: ...
