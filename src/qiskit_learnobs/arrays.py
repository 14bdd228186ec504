"""Array types, and the check that every numeric argument goes through."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
Complex = NDArray[np.complex128]
Codes = NDArray[np.uint8]
AnyArray = NDArray[Any]


def real_array(name: str, value: ArrayLike) -> Array:
    """``value`` as float64, refusing text, complex numbers, NaN and infinity."""
    array = np.asarray(value)
    if array.dtype != np.float64:
        if array.dtype.kind not in "biufO":
            raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}.")
        array = array.astype(np.float64)
    if 0 in np.isfinite(array).tobytes():  # far quicker than all() on small arrays
        where = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        raise ValueError(f"{name} must be finite, but holds NaN or infinity at index {where}.")
    return array
