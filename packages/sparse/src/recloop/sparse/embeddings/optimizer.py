"""The sparse optimizer that trains embedding tables from the gradient of their pooled output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recloop.core.distributed.sharded_tensor import copy_into, get_local_shards
from recloop.core.errors import UserError
from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.embeddings.fused_update import MOMENT_NAMES, Hyperparameters, TableOptimizerType
from recloop.sparse.embeddings.tables import PooledTables


class TableOptimizer(torch.optim.Optimizer):
    """Updates only the rows that a step looked up, each once, with its summed gradient.

        pooled = optimizer.lookup(bags)
        compute_loss(pooled).backward()  # any number of times
        optimizer.step()

    The pooled output is this optimizer's only parameter, so learning rate schedulers, gradient
    scalers and gradient clipping work as with any other optimizer.

    Args:
        tables: The tables to train, already on their final device and with their final dtype.
        optimizer_type: "sgd", "adagrad", "rowwise_adagrad" (one accumulator per row, as in
            FBGEMM) or "adam" (as `torch.optim.SparseAdam`).
        lr: The learning rate.
        eps: Added to the square root of the second moment.
        betas: The decay rates of Adam's moments.
        prefix: The prefix of `tables` in the model's state dict, such as "tables.".
        initial_accumulator_value: The initial value of Adagrad's accumulators.

    Raises:
        UserError: If `optimizer_type` is unknown, `lr` is negative or `eps` is not positive.
    """

    found_inf: Tensor | None = None
    """A scalar on the device, set by the finite check. `step()` has no effect if it is nonzero."""

    def __init__(
        self,
        tables: PooledTables,
        optimizer_type: TableOptimizerType = "rowwise_adagrad",
        *,
        lr: float,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        prefix: str = "",
        initial_accumulator_value: float = 0.0,
    ) -> None:
        if optimizer_type not in MOMENT_NAMES:
            raise UserError(
                f"optimizer_type must be one of {', '.join(MOMENT_NAMES)}, got {optimizer_type!r}"
            )
        if lr < 0 or eps <= 0:
            raise UserError(f"TableOptimizer requires lr >= 0 and eps > 0, got {lr=} and {eps=}")
        super().__init__([{"params": []}], {"lr": lr, "eps": eps, "betas": betas})
        self.tables = tables
        self.optimizer_type = optimizer_type
        self._prefix = prefix
        self._backend = tables.create_backend(optimizer_type)
        self.obeys_found_inf = self._backend.supports_skip
        self._step_count: int | Tensor = 0
        self._lookup_context: object = None
        self._decay: Tensor | None = None
        if initial_accumulator_value:
            for accumulator in self.get_moments().get("sum", {}).values():
                for shard in get_local_shards(accumulator).values():
                    shard.fill_(initial_accumulator_value)

    @property
    def steps(self) -> int:
        """The number of completed updates. Reading it may synchronize with the device."""
        return int(self._step_count)

    def _get_hyperparameters(self) -> Hyperparameters:
        group = self.param_groups[0]
        return Hyperparameters(group["lr"], float(group["eps"]), group["betas"])

    def lookup(self, bags: Bags | ValidatedBags, decay: Tensor | None = None) -> Tensor:
        """Run the pooled embedding lookup and save its indices for the next `step()`.

        Args:
            bags: Feature-major ids and offsets. `offsets` has shape [F * B + 1].
            decay: L2 coefficients of shape [B, F]. `step()` adds `decay * pooled` to the gradient.

        Returns:
            A leaf tensor of shape [B, sum(embedding_dim)] that requires gradients.

        Raises:
            UserError: If the gradient of the previous lookup has not been applied, the offsets
                are malformed, or an id is out of range for its table.
        """
        group = self.param_groups[0]
        if group["params"] and group["params"][0].grad is not None:
            raise UserError(
                "call lookup() once per step: the gradient of the previous lookup has not been "
                "applied by step() or discarded by zero_grad()"
            )
        pooled, self._lookup_context = self._backend.lookup_pooled(
            bags, self._step_count, self._get_hyperparameters(), decay
        )
        self._decay = None if self._backend.applies_decay else decay
        group["params"] = [pooled.requires_grad_()]
        return pooled

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradient of the last lookup. `set_to_none` is ignored."""
        for pooled in self.param_groups[0]["params"]:
            pooled.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Apply the gradient of the last lookup to the tables, if there is one."""
        group = self.param_groups[0]
        context = self._lookup_context
        if context is None or group["params"][0].grad is None:
            return
        pooled_gradient = group["params"][0].grad
        if self._decay is not None:
            self._add_decay(pooled_gradient, group["params"][0].detach(), self._decay)
        self._lookup_context = None
        group["params"] = []

        skip = self.found_inf
        if skip is not None and not isinstance(self._step_count, Tensor):
            # Only the device knows whether a step is skipped, so the count moves there.
            self._step_count = skip.new_full((), self._step_count, dtype=torch.float64)
        self._backend.apply_gradient(
            context, pooled_gradient, self._step_count, self._get_hyperparameters(), skip
        )
        if not (isinstance(self._step_count, Tensor) and self._backend.increments_step_count):
            self._step_count += 1 if skip is None else skip == 0

    def _add_decay(self, pooled_gradient: Tensor, pooled: Tensor, decay: Tensor) -> None:
        embedding_dims = self.tables.widths
        if len(set(embedding_dims)) > 1:
            expanded_decays = [
                column.expand(-1, embedding_dim)
                for column, embedding_dim in zip(decay.split(1, 1), embedding_dims, strict=True)
            ]
            pooled_gradient.addcmul_(pooled, torch.cat(expanded_decays, dim=1))
            return
        shape = (len(embedding_dims), embedding_dims[0])
        pooled_gradient.unflatten(1, shape).addcmul_(pooled.unflatten(1, shape), decay[:, :, None])

    def get_moments(self) -> Mapping[str, Mapping[str, Any]]:
        """Return writable views of the optimizer state, by moment name and then by table name."""
        return self._backend.get_optimizer_state()

    def _get_weight_key(self, table_name: str) -> str:
        return f"{self._prefix}{table_name}.weight"

    def state_dict(self) -> dict[str, Any]:
        """Return the state, keyed like the tables' weights in the model's state dict."""
        moments = self.get_moments()
        step_count = self.steps
        state = {}
        for table_name in self.tables.tables_by_name:
            table_moments = {name: views[table_name] for name, views in moments.items()}
            state[self._get_weight_key(table_name)] = {"step": step_count, **table_moments}
        group = {key: value for key, value in self.param_groups[0].items() if key != "params"}
        return {"rule": self.optimizer_type, "group": group, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy `state_dict` into the optimizer state in place.

        Raises:
            UserError: If `state_dict` was saved by another optimizer type.
        """
        if state_dict["rule"] != self.optimizer_type:
            raise UserError(
                f"cannot load the state of optimizer_type={state_dict['rule']!r} into a "
                f"TableOptimizer with optimizer_type={self.optimizer_type!r}"
            )
        saved_state = state_dict["state"]
        self._step_count = max(table_state["step"] for table_state in saved_state.values())
        self.param_groups[0].update(state_dict["group"])
        for moment_name, views in self.get_moments().items():
            for table_name, view in views.items():
                copy_into(view, saved_state[self._get_weight_key(table_name)][moment_name])
