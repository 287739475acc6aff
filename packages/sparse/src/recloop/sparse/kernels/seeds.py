"""Independent RNG streams derived from one seed."""

import numpy as np
import xxhash


def derive_rng_key(seed: int, stream_label: str) -> np.uint64:
    """Return the key of the counter-based RNG stream `stream_label`, such as `epoch/3`.

    Stored runs depend on the hashed text, so neither its format nor the labels may change.
    """
    return np.uint64(xxhash.xxh64_intdigest(f"{seed}/{stream_label}".encode()))
