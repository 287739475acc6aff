"""PyTorch's optimizers with their step replaced by one Triton kernel.

The class names and the state are PyTorch's, so a checkpoint resumes with either implementation.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from recloop.sparse.kernels.triton.dense_update import ParameterState, update_parameters


class _TritonStep(torch.optim.Optimizer):
    optimizer_type: ClassVar[str]
    moment_names: ClassVar[tuple[str, ...]]
    obeys_found_inf = True
    found_inf: Tensor
    """Set by the updater's guard."""

    def _get_state(self, parameter: Tensor, gradient: Tensor) -> ParameterState:
        if not self.moment_names:
            return ParameterState(parameter, gradient, parameter, parameter, parameter)
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros(())
            state.update({name: torch.zeros_like(parameter) for name in self.moment_names})
        first, second = state[self.moment_names[0]], state[self.moment_names[-1]]
        return ParameterState(parameter, gradient, state["step"], first, second)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            learning_rate = group["lr"]
            if not isinstance(learning_rate, Tensor):
                learning_rate = torch.full_like(self.found_inf, learning_rate)
            states = [
                self._get_state(parameter, parameter.grad.contiguous())
                for parameter in group["params"]
                if parameter.grad is not None
            ]
            update_parameters(
                self.optimizer_type,
                states,
                learning_rate,
                self.found_inf,
                eps=group.get("eps", 0.0),
                weight_decay=group["weight_decay"],
                betas=group.get("betas", (1.0, 1.0)),
            )


class SGD(_TritonStep, torch.optim.SGD):
    optimizer_type = "sgd"
    moment_names = ()


class Adagrad(_TritonStep, torch.optim.Adagrad):
    optimizer_type = "adagrad"
    moment_names = ("sum",)


class AdamW(_TritonStep, torch.optim.AdamW):
    optimizer_type = "adam"
    moment_names = ("exp_avg", "exp_avg_sq")


DENSE_OPTIMIZERS: dict[str, Any] = {cls.optimizer_type: cls for cls in (SGD, Adagrad, AdamW)}
