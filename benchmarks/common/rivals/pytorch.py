"""PyTorch, eager and compiled."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common.cases import CROSS_CHANNEL_NORM, L2_NORMALIZE, Case
from benchmarks.common.timing import THREADS, Runner

torch.set_num_threads(THREADS)

Formula = Callable[..., torch.Tensor]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().double().numpy()


def formulas(case: Case) -> list[Formula]:
    """First from elementwise ops, which is what the compiler gets; then on the fused norm."""
    axis, scale_shape = case.axis, case.scale_shape

    def squares(x: torch.Tensor) -> torch.Tensor:
        return (x * x).sum(axis, keepdim=True)

    def norm(x: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(x, dim=axis, keepdim=True)

    if case.op == L2_NORMALIZE:
        return [
            lambda x: x * squares(x).clamp_min(1e-12).rsqrt(),
            lambda x: torch.nn.functional.normalize(x, dim=axis),
        ]
    if case.op == CROSS_CHANNEL_NORM:
        return [
            lambda x, s: x * (squares(x) + 1e-6).rsqrt() * s.to(x.dtype).view(scale_shape),
            lambda x, s: x * (norm(x).square() + 1e-6).rsqrt() * s.to(x.dtype).view(scale_shape),
        ]
    return [
        lambda x, y: squares((x - y).flatten(1)),
        lambda x, y: norm((x - y).flatten(1)).square(),
    ]


def formulations(case: Case, backward: bool) -> dict[str, list[Runner]]:
    output_gradient, *inputs = (
        torch.from_numpy(values).to(getattr(torch, dtype), copy=True)
        for values, dtype in case.arguments()
    )
    for tensor in inputs:
        tensor.requires_grad_(backward)

    def runner(formula: Formula) -> Runner:
        def with_backward() -> list[torch.Tensor]:
            output = formula(*inputs)
            return [output, *torch.autograd.grad(output, inputs, output_gradient)]

        return with_backward if backward else lambda: [formula(*inputs)]

    torch.compiler.reset()  # or it would run out of recompilations, and run eagerly
    written = formulas(case)
    compiled = torch.compile(written[0], dynamic=False, fullgraph=True)
    return {"torch": [runner(formula) for formula in written], "torch.compile": [runner(compiled)]}
