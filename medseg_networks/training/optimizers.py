"""Muon for the weight matrices and convolution kernels of a network, with AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from medseg_networks.utils.cuda_graph import CudaGraphFunction
from medseg_networks.utils.device import select_dtype

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # by Keller Jordan
NEWTON_SCHULZ_STEPS = 5


def _iterate_on_gram_matrix(x: Tensor) -> Tensor:
    """The same iteration with two products of the full width instead of ten. It is unstable in 16 bits."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = x @ x.mT
    product = torch.eye(x.shape[1], device=x.device)
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor @ product
        if step < NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return product @ x


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return the matrices (N, rows, columns) with all singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    x = x.to(select_dtype(x.device)).contiguous()
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        return _iterate_on_gram_matrix(x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def compute_directions(velocities: list[Tensor], momentum: float, *gradients: Tensor) -> list[Tensor]:
    """Update the velocities, and return each matrix's step at a learning rate of 1, batched by shape."""
    torch._foreach_lerp_(velocities, gradients, 1 - momentum)
    directions = list(torch._foreach_lerp(gradients, velocities, momentum))
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for matrix in directions:
        by_shape[matrix.shape].append(matrix.movedim(1, -1))  # the channels-last order that kernels are stored in
    for matrices in by_shape.values():
        stack = torch.stack(matrices)
        steps = orthogonalize_matrices(stack.flatten(2))
        steps = steps.float() * (0.2 * max(steps.shape[1:]) ** 0.5)
        torch._foreach_copy_(matrices, steps.reshape(stack.shape).unbind(0))
    return directions


def _is_matrix(parameter: Tensor) -> bool:
    """Very thin matrices, such as attention bias tables, are lookup tables rather than linear maps."""
    return parameter.ndim > 1 and min(parameter.shape[0], parameter.numel() // parameter.shape[0]) > 8


class Muon(torch.optim.Optimizer):
    """Muon for matrices and kernels and AdamW for the other parameters, with one learning rate.

    Muon's step is scaled by 0.2·√(larger side), which gives it the size of AdamW's. `torch.optim.Muon` accepts no
    kernels or vectors, and computes in bf16 even on CPUs that only emulate it.

    Args:
        params: the parameters to optimise.
        lr: the learning rate.
        weight_decay: the decoupled weight decay, which applies to the matrices only.
        momentum: the Nesterov momentum of the matrices.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float = 3e-3, weight_decay: float = 0.0, momentum: float = 0.95
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._directions: dict[object, CudaGraphFunction] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too. It replaces the velocities, which invalidates the CUDA graphs."""
        super().__setstate__(state)
        self._directions = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            matrices: dict[Tensor, Tensor] = {}
            others: dict[Tensor, Tensor] = {}
            for parameter in group["params"]:
                if parameter.grad is not None:
                    (matrices if _is_matrix(parameter) else others)[parameter] = parameter.grad
            if matrices:
                self._apply_muon(matrices, group)
            self._apply_adamw(others, group["lr"])
        return loss

    def _get_states(
        self, name: str, parameters: Iterable[Tensor], initialize: Callable[[Tensor], Tensor] = torch.zeros_like
    ) -> list[Tensor]:
        """Return the state tensor `name` of each parameter, which is created on first use."""
        states = [(self.state[parameter], parameter) for parameter in parameters]
        return [
            state[name] if name in state else state.setdefault(name, initialize(weight)) for state, weight in states
        ]

    def _apply_muon(self, gradients: dict[Tensor, Tensor], group: dict[str, Any]) -> None:
        parameters = list(gradients)
        key = (group["momentum"], *map(id, gradients))
        if key not in self._directions:
            velocities = self._get_states("velocity", parameters)
            self._directions[key] = CudaGraphFunction(partial(compute_directions, velocities, group["momentum"]))
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, list(self._directions[key](*gradients.values())), alpha=-group["lr"])

    def _apply_adamw(self, gradients: dict[Tensor, Tensor], lr: float) -> None:
        adamw(
            list(gradients),
            list(gradients.values()),
            self._get_states("exp_avg", gradients),
            self._get_states("exp_avg_sq", gradients),
            [],
            self._get_states("step", gradients, lambda _: torch.zeros(())),
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
            foreach=True,
        )
