"""Pairwise distances and nearest neighbours beside PyTorch. tests/cuda/gpu_check.py runs it."""

import sys

import torch
from binding import Library, point_fields

from benchmarks.card.launching import device_of, launcher, milliseconds

# Queries, keys, their length, and how many nearest to find, or None for the whole matrix.
CASES = [
    (8192, 8192, 3, None),
    (8192, 8192, 128, None),
    (4096, 4096, 768, None),
    (512, 512, 128, None),
    (1024, 100_000, 3, 10),
    (1024, 100_000, 128, 10),
    (1024, 100_000, 128, 100),
    (1, 1_000_000, 128, 10),
]
EXACT = "donot_use_mm_for_euclid_dist"


def measure(library: Library, rows: int, key_rows: int, length: int, k: int | None) -> None:
    device = device_of(library)
    x, y = (torch.randn(count, length, device=device) for count in (rows, key_rows))
    out = torch.empty(rows, k or key_rows, device=device)
    fields = point_fields("float32", "euclidean", (1, *x.shape), (1, *y.shape)) | {"x": x, "y": y}
    if k is None:
        ours = launcher(library, "pairwise", fields | {"out": out})
    else:
        indices = torch.empty_like(out, dtype=torch.int64)
        outputs = {"k": k, "distances": out, "indices": indices}
        ours = launcher(library, "neighbors", fields | outputs)

    def peer(mode: str = "use_mm_for_euclid_dist", precision: str = "highest") -> torch.Tensor:
        torch.set_float32_matmul_precision(precision)
        matrix = torch.cdist(x, y, compute_mode=mode)
        return matrix if k is None else matrix.topk(k, largest=False).values

    ours()
    torch.testing.assert_close(out, peer(EXACT), rtol=1e-4, atol=0)
    times = milliseconds([ours, lambda: peer(EXACT), peer, lambda: peer(precision="high")], device)
    case = f"{rows}x{key_rows} matrix" if k is None else f"{k} nearest of {key_rows} for {rows}"
    print(f"| {case}, D = {length} | {' | '.join(f'{time:.3f}' for time in times)} |", flush=True)


def main() -> None:
    library = Library(sys.argv[1])
    print("\nMilliseconds, float32.\n")
    print("| Case | ours | cdist by differences | by the expansion | by the expansion in TF32 |")
    print("|---|" + "--:|" * 4)
    for rows, key_rows, length, k in CASES:
        if library.emulator is not None:
            rows, key_rows = min(rows, 5), min(key_rows, 200)
        measure(library, rows, key_rows, length, k)


if __name__ == "__main__":
    main()
