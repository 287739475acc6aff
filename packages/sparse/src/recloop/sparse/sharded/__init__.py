"""Embedding tables sharded over workers. No other subpackage imports TorchRec or FBGEMM."""

from recloop.core.errors import UserError
from recloop.sparse.sharded.warning_filters import (
    ignore_torchrec_deprecations,
    suppress_torchrec_logs,
)

try:
    with suppress_torchrec_logs():
        import torchrec.distributed.train_pipeline  # noqa: F401
except Exception as error:  # a build for another PyTorch version can raise any exception
    raise UserError(
        f"sharded tables require TorchRec, which failed to import: {error}\n"
        "Install recloop-sparse[torchrec]. Without a GPU, replace fbgemm-gpu with fbgemm-gpu-cpu"
    ) from None

from recloop.sparse.sharded.sharder import Sharder
from recloop.sparse.sharded.torchrec_task import TorchRecTask

ignore_torchrec_deprecations()

__all__ = ["Sharder", "TorchRecTask"]
