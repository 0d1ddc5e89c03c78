"""The optimisers and their learning rate schedule."""

import torch
from torch import Tensor, nn

from uvos_stream.train.recipe import OptimiserSettings

MIN_MUON_DIMENSION = 16


class Optimiser:
    """SGD, AdamW, or Muon for the weight matrices with AdamW for the other parameters.

    Muon halves the number of steps that a short run needs.
    """

    def __init__(self, network: nn.Module, settings: OptimiserSettings) -> None:
        self.settings = settings
        self.parameters = list(network.parameters())
        learning_rate = settings.rate
        weight_decay = settings.weight_decay
        # Muon accepts only 2D tensors, so it updates a flattened view of each convolution kernel.
        self.matrix_views = {
            weight: _flatten_to_matrix(weight.detach())
            for weight in self.parameters
            if settings.name == "muon"
            and weight.ndim > 1
            and min(_flatten_to_matrix(weight).shape) >= MIN_MUON_DIMENSION
        }
        non_muon_parameters = [
            weight for weight in self.parameters if weight not in self.matrix_views
        ]
        self.optimisers: list[torch.optim.Optimizer]
        if settings.name == "sgd":
            self.optimisers = [
                torch.optim.SGD(
                    non_muon_parameters, learning_rate, momentum=0.9, weight_decay=weight_decay
                )
            ]
        else:
            self.optimisers = [
                torch.optim.AdamW(
                    non_muon_parameters,
                    learning_rate,
                    (0.9, 0.99),
                    weight_decay=weight_decay,
                    fused=True,
                )
            ]
        if self.matrix_views:
            views = list(self.matrix_views.values())
            self.optimisers.append(
                torch.optim.Muon(views, learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw")
            )

    def apply_gradients(self, step: int, step_count: int) -> float:
        """Update the parameters, clear the gradients, and return their norm before clipping.

        The learning rate is that of the zero-based `step` in a run of `step_count` steps.
        """
        settings = self.settings
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, settings.clip or float("inf"))
        warmup_rate = settings.rate * min(1, (step + 1) / (settings.warmup + 1))
        for weight, view in self.matrix_views.items():
            view.grad = None if weight.grad is None else _flatten_to_matrix(weight.grad)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = (
                warmup_rate * (1 - step / step_count) ** settings.power
            )
            optimiser.step()
        for weight in self.parameters:
            weight.grad = None
        return float(gradient_norm)

    def export_state(self) -> dict[str, Tensor]:
        """Return the state tensors, keyed by `{optimiser_index}.{parameter_index}.{name}`."""
        return {
            f"{optimiser_index}.{parameter_index}.{name}": tensor.contiguous()
            for optimiser_index, optimiser in enumerate(self.optimisers)
            for parameter_index, tensors in optimiser.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the optimisers from `state`, a result of `export_state`."""
        state_dicts = [optimiser.state_dict() for optimiser in self.optimisers]
        for key, tensor in state.items():
            optimiser_index, parameter_index, name = key.split(".")
            parameter_states = state_dicts[int(optimiser_index)]["state"]
            parameter_states.setdefault(int(parameter_index), {})[name] = tensor
        for optimiser, state_dict in zip(self.optimisers, state_dicts, strict=True):
            optimiser.load_state_dict(state_dict)


def _flatten_to_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1)
