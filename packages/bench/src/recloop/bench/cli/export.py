"""`recbench export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli import options
from recloop.bench.cli.console import CommandResult, JsonFlag, execute_command, require_module


def export(
    run: options.RunDirectory,
    out: Annotated[
        Path, Option(help="The directory for the weights, feature spec and ONNX graph.")
    ],
    checkpoint: options.Checkpoint = None,
    model: options.CustomModel = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model that can be served without PyTorch."""
    require_module("recloop.sparse", "recloop-sparse")

    def compute_result() -> CommandResult:
        from recloop import sparse

        metadata = sparse.export(
            run, out, checkpoint=options.parse_checkpoint(checkpoint), model=model
        )
        return metadata | {"out": str(out)}

    execute_command(
        compute_result, lambda result: f"the model of step {result['step']} is in {out}", as_json
    )
