"""The CUDA kernels beside PyTorch and a device-to-device copy. tests/cuda/gpu_check.py runs it."""

import math
import sys
from collections.abc import Callable

import torch
import torch._functorch.config
from binding import Library, distance_fields, normalization_fields

from benchmarks.card.launching import device_of, launcher, milliseconds

Tensors = tuple[torch.Tensor, ...]

# As (outer, axis, inner). All but the last two are far larger than the L2 cache.
CASES = [
    ("l2_normalize", (262144, 768, 1)),
    ("l2_normalize", (1048576, 128, 1)),
    ("l2_normalize", (2097152, 101, 1)),
    ("l2_normalize", (33554432, 3, 1)),
    ("l2_normalize", (16, 8388608, 1)),
    ("l2_normalize", (4096, 16384, 3)),
    ("squared_l2_distance", (262144, 768, 1)),
    ("cosine_similarity", (262144, 768, 1)),
    ("cross_channel_norm", (256 * 1444, 512, 1)),
    ("cross_channel_norm", (256, 512, 1444)),
    ("cross_channel_norm", (8, 512, 1444)),
    ("cross_channel_norm", (1, 512, 1444)),
]
# Full-size tensors read or written, forward and backward, if each is touched once.
TRAFFIC = {
    "l2_normalize": (2, 3),
    "cross_channel_norm": (2, 3),
    "squared_l2_distance": (2, 4),
    "cosine_similarity": (2, 4),
}
EPSILON = 1e-6


def l2_normalize(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(x, dim=1, eps=EPSILON)


def cross_channel_norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return l2_normalize(x) * scale.to(x.dtype)[:, None]


def squared_l2_distance(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x - y).square().sum(1)


def cosine_similarity(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cosine_similarity(x, y, dim=1, eps=EPSILON)


def ours(
    library: Library, op: str, inputs: Tensors, upstream: torch.Tensor
) -> tuple[list[Callable[[], None]], Tensors]:
    """Functions that queue the forward and the backward op, and the tensors that they write."""
    x = inputs[0]
    dtype = str(x.dtype).removeprefix("torch.")
    results = (torch.empty_like(upstream), *map(torch.empty_like, inputs))
    if op == "squared_l2_distance":
        name, fields = "distance", distance_fields(dtype, dtype, len(x), len(x), x.shape[1])
        keys, upstream_key, result_keys = ("x", "y"), "dout", ("out", "dx", "dy")
    elif op == "cosine_similarity":
        name, fields = "cosine", normalization_fields(dtype, x.shape, EPSILON**2, "max_squared")
        keys, upstream_key, result_keys = ("x", "y"), "dout", ("out", "dx", "dy")
    else:
        name, fields = "normalize", normalization_fields(dtype, x.shape, EPSILON, "max_norm")
        keys, upstream_key, result_keys = ("x", "scale"), "dy", ("y", "dx", "dscale")
    fields |= dict(zip(keys, inputs, strict=False))
    out, *gradients = zip(result_keys, results, strict=False)
    return [
        launcher(library, name, fields | dict([out])),
        launcher(library, name + "_grad", fields | dict(gradients) | {upstream_key: upstream}),
    ], results


def peer(function: Callable[..., torch.Tensor], inputs: Tensors, upstream: torch.Tensor) -> list:
    """Functions that run the forward and the backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [
        lambda: function(*leaves),
        lambda: torch.autograd.grad(output, leaves, upstream, retain_graph=True),
    ]


def measure(
    library: Library, op: str, shape: tuple[int, ...], dtype: torch.dtype, device: str
) -> None:
    def random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=device, dtype=dtype)

    function, x = globals()[op], random(*shape)
    inputs, upstream = (x,), random(*shape)
    if op == "cross_channel_norm":
        inputs = (x, random(shape[1]).float() + 20)
    elif op != "l2_normalize":
        inputs, upstream = (x, random(*shape)), random(shape[0], 1)

    # Our cosines are float32 whatever the input.
    passes, results = ours(
        library, op, inputs, upstream.float() if op == "cosine_similarity" else upstream
    )
    for run in passes:
        run()
    forward, backward = peer(function, tuple(t.double() for t in inputs), upstream.double())
    for result, truth in zip(results, (forward(), *backward()), strict=True):
        error = float((result - truth.detach()).norm() / truth.detach().norm())
        if not error < (1e-5 if dtype == torch.float32 else 1e-2):
            sys.exit(f"{op} {shape} {dtype}: off by {error:.1e}")
    del forward, backward, result, truth

    torch.compiler.reset()
    eager = peer(function, inputs, upstream)
    compiled = peer(torch.compile(function, dynamic=False), inputs, upstream)
    target = torch.empty_like(x)
    for index, name in enumerate(("forward", "backward")):
        rivals = [runs[index] for runs in (passes, eager, compiled)]
        *times, copy = milliseconds([*rivals, lambda: target.copy_(x)], device)
        share = copy / 2 * TRAFFIC[op][index] / times[0]
        print(
            f"| {op} {str(dtype).removeprefix('torch.')} {'x'.join(map(str, shape))} {name} | "
            + " | ".join(f"{time:.3f}" for time in (*times, copy))
            + f" | {share:.0%} | {times[2] / times[0]:.2f} |",
            flush=True,
        )


def main() -> None:
    library = Library(sys.argv[1])
    device = device_of(library)
    # The backward pass is timed many times over one forward pass, so it must keep its inputs.
    torch._functorch.config.donated_buffer = False
    print(f"\n{torch.cuda.get_device_name() if device == 'cuda' else 'Emulated'}; milliseconds\n")
    print("| Case | ours | eager | compiled | copy | share of copy bandwidth | compiled / ours |")
    print("|---|" + "--:|" * 6)
    for op, shape in CASES:
        if device == "cpu":
            shape = tuple(min(size, math.isqrt(size) // 64 + 4) for size in shape)
        for dtype in (torch.float32, torch.bfloat16):
            measure(library, op, shape, dtype, device)


if __name__ == "__main__":
    main()
