"""Each framework in a process of its own, so that none inherits another's heap or spinning threads.

A module here has `formulations(case, backward)`, which maps each of its columns to the ways a user
might write the op, and `to_numpy(tensor)`. A formulation returns the output and then any gradients.
"""

import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.common.cases import Case
from benchmarks.common.timing import Runner, turn, wait_until_idle

Samples = list[np.ndarray]

_runners: dict[str, Runner] = {}  # of the rival's own process


def sample(array: np.ndarray) -> np.ndarray:
    """The same few thousand elements of any array of this size."""
    return array.ravel()[np.random.default_rng(0).integers(array.size, size=4096)].astype(float)


def _prepare(module_name: str, case: Case, backward: bool) -> dict[str, Samples]:
    module = importlib.import_module(f"{__name__}.{module_name}")
    _runners.clear()
    for column, formulations in module.formulations(case, backward).items():
        trials = formulations * 2 if len(formulations) > 1 else []
        _runners[column] = min(trials, key=turn, default=formulations[0])
    samples = {
        column: [sample(module.to_numpy(result)) for result in runner()]
        for column, runner in _runners.items()
    }
    wait_until_idle()
    return samples


def _turn(column: str) -> float:
    return turn(_runners[column])


class Process:
    def __init__(self) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._executor.submit(function, *arguments).result()


class Rival(Process):
    def __init__(self, module_name: str) -> None:
        super().__init__()
        self._module_name = module_name

    def prepare(self, case: Case, backward: bool) -> dict[str, Samples]:
        """Keeps the fastest formulation of each column, and returns samples of its results."""
        return self.call(_prepare, self._module_name, case, backward)

    def turn(self, column: str) -> float:
        return self.call(_turn, column)
