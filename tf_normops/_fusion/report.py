"""What `fuse` has done with each class of layer, and why."""

from collections import Counter, defaultdict

import keras

CHANGED = "changed"
FUSED_BEFORE = "fused already"


class Report:
    def __init__(self) -> None:
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, layer: keras.Layer, outcome: str) -> None:
        """`outcome` is one of the two above, or else the reason for leaving the layer."""
        self._outcomes[type(layer).__name__][outcome] += 1

    def count(self, outcome: str) -> int:
        return sum(outcomes[outcome] for outcomes in self._outcomes.values())

    def __str__(self) -> str:
        lines = []
        for name, outcomes in self._outcomes.items():
            parts = [f"{outcomes[CHANGED]} {CHANGED}"]
            for outcome, count in outcomes.items():
                if outcome == FUSED_BEFORE:
                    parts.append(f"{count} {outcome}")
                elif outcome != CHANGED:
                    parts.append(f"{count} left, since {outcome}")
            lines.append(f"{name}: {'; '.join(parts)}")
        return "\n".join(lines) or "The model has no normalisation layer that fuse knows."
