"""Measuring the time and memory of each layer, on a copy of one layer at a time."""

import copy
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from recloop.pipe.partition.plan import LayerCost
from recloop.pipe.runtime.micro_batches import copy_tensors
from recloop.pipe.runtime.stage import create_autocast

_TIMED_REPETITIONS = 2


def _get_tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _get_storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Return the size in bytes of each distinct storage, keyed by its address."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def get_state_tensors(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def _copy_layer(layer: nn.Module) -> nn.Module:
    # `deepcopy` fails on the non-leaf tensors that hooks such as `spectral_norm` store.
    attributes = [value for module in layer.modules() for value in vars(module).values()]
    non_leaves = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(layer, {id(tensor): tensor.detach() for tensor in non_leaves})


def _detach_as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@dataclasses.dataclass
class LayerProfiler:
    device: torch.device
    optimizer: Optimizer | None
    precision: str
    state_bytes: dict[Tensor, int] = dataclasses.field(default_factory=dict)
    """The size of each profiled parameter or buffer, with its gradient and optimizer state."""

    def time_call[T](self, function: Callable[[], T]) -> tuple[float, T]:
        """Return the elapsed seconds, including asynchronous device work, and the result."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize(self.device)
        start_s = time.perf_counter()
        result = function()
        synchronize(self.device)
        return time.perf_counter() - start_s, result

    def profile_layers(
        self,
        named_layers: Sequence[tuple[str, nn.Module]],
        value: object,
        loss_fn: Callable[[object], object],
    ) -> Iterator[LayerCost]:
        """Run one profiling pass over all layers, starting from the model input `value`."""
        is_saved = False
        for index, (name, layer) in enumerate(named_layers):
            layer_loss_fn = loss_fn if index == len(named_layers) - 1 else None
            cost, value, is_saved = self._profile_layer(name, layer, layer_loss_fn, value, is_saved)
            yield cost

    def _profile_layer(
        self,
        name: str,
        original_layer: nn.Module,
        loss_fn: Callable[[object], object] | None,
        value: object,
        is_input_saved: bool,
    ) -> tuple[LayerCost, object, bool]:
        """Return the layer's cost, its output, and `is_input_saved` for the next layer.

        `is_input_saved` means that an earlier layer's `activation_bytes` already includes `value`.
        """
        layer = _copy_layer(original_layer).to(self.device)

        def run_forward() -> tuple[object, object, object]:
            inputs = copy_tensors(value, self.device)
            with create_autocast(self.device, self.precision):
                output = layer(inputs)
                return inputs, output, output if loss_fn is None else loss_fn(output)

        def time_backward(result: object) -> float:
            roots = [tensor for tensor in _get_tensors(result) if tensor.requires_grad]
            gradients = [torch.full_like(root, 1 / max(root.numel(), 1)) for root in roots]
            for tensor in _get_tensors(value):
                tensor.grad = None
            if not roots:
                return 0
            return self.time_call(lambda: torch.autograd.backward(roots, gradients))[0]

        saved_tensors: list[Tensor] = []

        def record_saved_tensor(tensor: Tensor) -> Tensor:
            saved_tensors.append(tensor.detach())
            return saved_tensors[-1]

        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
            inputs, output, result = run_forward()
        # Warm-up. The timed passes then accumulate into existing gradients, as in training.
        time_backward(result)

        counted_inputs = _get_tensors(inputs) if is_input_saved else []
        counted_storages = _get_storage_sizes([*get_state_tensors(layer), *counted_inputs])
        activation_storages = {
            address: size
            for address, size in _get_storage_sizes(saved_tensors).items()
            if address not in counted_storages
        }
        output_addresses = _get_storage_sizes(_get_tensors(output)).keys()
        is_output_saved = output_addresses <= (activation_storages | counted_storages).keys()
        saved_tensors.clear()

        forward_times_s = []
        backward_times_s = []
        for _ in range(_TIMED_REPETITIONS):
            forward_s, (_, _, result) = self.time_call(run_forward)
            forward_times_s.append(forward_s)
            backward_times_s.append(time_backward(result))
        update_s = self._profile_optimizer_step(original_layer, layer)
        output_bytes = _count_bytes(_get_tensors(output))
        gradient_bytes = [_count_bytes([p]) for p in layer.parameters() if p.requires_grad]
        cost = LayerCost(
            name,
            forward_s=statistics.fmean(forward_times_s),
            backward_s=statistics.fmean(backward_times_s),
            update_s=update_s,
            state_bytes=sum(self.state_bytes[t] for t in get_state_tensors(original_layer)),
            activation_bytes=sum(activation_storages.values()),
            output_bytes=output_bytes,
            scratch_bytes=2 * output_bytes + max(gradient_bytes, default=0),
        )
        return cost, pytree.tree_map_only(Tensor, _detach_as_leaf, output), is_output_saved

    def _profile_optimizer_step(self, original_layer: nn.Module, layer: nn.Module) -> float:
        """Time an optimizer step on the copy `layer`, and record the original's `state_bytes`."""
        copies = dict(zip(original_layer.parameters(), layer.parameters(), strict=True))
        update_s = 0.0
        optimizer_state: Mapping[Tensor, object] = {}
        if (optimizer := self._create_layer_optimizer(copies)) is not None:
            optimizer.step()  # allocates the optimizer state
            update_s, _ = self.time_call(optimizer.step)
            optimizer_state = optimizer.state
        for buffer in original_layer.buffers():
            self.state_bytes[buffer] = _count_bytes([buffer])
        for parameter, parameter_copy in copies.items():
            state = [parameter_copy, parameter_copy.grad, optimizer_state.get(parameter_copy)]
            self.state_bytes[parameter] = _count_bytes(_get_tensors(state))
        return update_s

    def _create_layer_optimizer(
        self, copies: Mapping[nn.Parameter, nn.Parameter]
    ) -> Optimizer | None:
        """Return an optimizer for the parameter copies, with the user's class and options."""
        if self.optimizer is None:
            return None
        groups = []
        for group in self.optimizer.param_groups:
            parameters = [copies[parameter] for parameter in group["params"] if parameter in copies]
            if parameters:
                groups.append({**group, "params": parameters})
        optimizer_class: Callable[..., Optimizer] = type(self.optimizer)
        return optimizer_class(groups, lr=groups[0]["lr"]) if groups else None
