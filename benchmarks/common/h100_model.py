"""Compiles a StableHLO program for an H100, without a card, and models what it would cost.

It reads the program from standard input and prints JSON. It runs in a Python of its own, which has
the GPU compiler of JAX's CUDA plugin.

The kernels, the matmuls' types and the memory are the compiler's. The time is a model on top of
them, good only for ratios: a kernel costs a launch, plus the larger of its traffic and its matmul
at the card's usual rates. A top-k costs only its bytes. A loop of unknown length is taken to run no
turn and a branch to go the cheaper way, as a rare repair does; both make the host wait.
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

LAUNCH_SECONDS, WAIT_SECONDS, BYTES_A_SECOND = 3e-6, 10e-6, 2.8e12
FLOPS = {"f32": 400e12, "f64": 55e12, "bf16": 750e12, "f16": 750e12}  # float32 is TF32
NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
NO_KERNEL |= {"copy-done", "async-done"}
READS_A_PART = {"dynamic-slice", "slice", "gather"}
ELEMENTWISE = {"add", "and", "bitcast", "compare", "convert", "divide", "maximum", "minimum"}
ELEMENTWISE |= {"multiply", "negate", "or", "select", "subtract"}
WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # and which operand holds the update


def compile_for_h100(program: str) -> Any:
    import jax_plugins.xla_cuda13 as plugin
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir
    from jax.experimental import topologies

    # The plugin holds a description of each card that it knows, as text.
    binary = Path(plugin.__file__).with_name("xla_cuda_plugin.so").read_bytes()
    last_line = b'device_description_str: "NVIDIA H100 80GB HBM3"'
    end = binary.index(last_line)
    card = binary[binary.rindex(b"# Copyright", 0, end) : end + len(last_line)].decode()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
    devices = xla_client.DeviceList(tuple(topology.devices))
    options = compiler.get_compile_options(1, 1)
    with mlir.make_ir_context():
        return topology.devices[0].client.compile(ir.Module.parse(program), devices, options)


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def arrays(self) -> list[tuple[str, list[int]]]:
        """The element type and the sizes of each of its results."""
        found = re.findall(r"(\w+)\[([^\]]*)\]", self.shape)
        return [(kind, [int(n) for n in re.findall(r"\d+", sizes)]) for kind, sizes in found]

    def bytes(self) -> float:
        return sum(
            math.prod(sizes) * int(re.sub(r"\D", "", kind) or 8) / 8
            for kind, sizes in self.arrays()
        )

    def callee(self, attribute: str) -> str:
        return re.findall(rf"{attribute}=%([^\s,]+)", self.attributes)[0]


Computation = dict[str, Instruction]


class Module:
    """An optimised HLO module, read from its text."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            if head := re.match(r"(ENTRY )?%(\S+) \(", line):
                current = self._computations.setdefault("entry" if head[1] else head[2], {})
            elif found := re.match(
                r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", line
            ):
                operands = re.findall(r"%([^\s,]+)", found[4])
                current[found[1]] = Instruction(found[2], found[3], operands, found[5])

    def cost(self, name: str = "entry") -> Counter:
        total, computation = Counter(), self._computations[name]
        for instruction in computation.values():
            if instruction.opcode in ("while", "conditional", "call"):
                total.update(self._control_flow_cost(instruction))
            elif instruction.opcode not in NO_KERNEL:
                reading = self._traffic(computation, instruction) / BYTES_A_SECOND
                busy = max(reading, self._matmul_seconds(computation, instruction))
                total.update(seconds=LAUNCH_SECONDS + busy, kernels=1)
        return total

    def _control_flow_cost(self, instruction: Instruction) -> Counter:
        if turns := re.search(r'known_trip_count":{"n":"(\d+)', instruction.attributes):
            body = self.cost(instruction.callee("body"))
            return Counter({key: value * int(turns[1]) for key, value in body.items()})
        wait = Counter() if instruction.opcode == "call" else Counter(seconds=WAIT_SECONDS)
        if instruction.opcode == "while":
            return wait
        names = re.findall(r"%([^\s,}]+)", instruction.attributes)
        branches = [self.cost(name) for name in names if name in self._computations]
        return wait + min(branches, key=lambda cost: cost["seconds"])

    def _matmul_seconds(self, computation: Computation, instruction: Instruction) -> float:
        if instruction.opcode == "fusion":
            fused = self._computations[instruction.callee("calls")]
            return sum(self._matmul_seconds(fused, inner) for inner in fused.values())
        if instruction.opcode != "dot" and "__cublas" not in instruction.attributes:
            return 0
        kind, sizes = computation[instruction.operands[0]].arrays()[0]
        axes = re.findall(r"lhs_contracting_dim\w*\W+?[{\[](.*?)[}\]]", instruction.attributes)[0]
        terms = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * math.prod(instruction.arrays()[0][1]) * terms / FLOPS[kind]

    def _traffic(self, computation: Computation, instruction: Instruction) -> float:
        written = instruction.bytes()
        if instruction.opcode == "fusion":
            fused = self._computations[instruction.callee("calls")]
            inputs = [name for name, inner in fused.items() if inner.opcode == "parameter"]
            return max(written + sum(_input_traffic(fused, name) for name in inputs), 0)
        if instruction.opcode in READS_A_PART:
            return 2 * written
        return written + sum(computation[name].bytes() for name in instruction.operands)


def _input_traffic(fused: Computation, parameter: str) -> float:
    """Negative for an input that is updated in place, since the result is then not all written."""
    whole, aliases = fused[parameter].bytes(), {parameter}
    for name, inner in fused.items():
        if inner.opcode == "bitcast" and inner.operands[0] in aliases:
            aliases.add(name)
    users = [i for i in fused.values() if i.opcode != "bitcast" and aliases & set(i.operands)]
    if users and all(i.opcode in WRITES_A_PART and i.operands[0] in aliases for i in users):
        return sum(fused[i.operands[WRITES_A_PART[i.opcode]]].bytes() for i in users) - whole
    return whole * _share_needed(fused, parameter)


def _share_needed(fused: Computation, name: str) -> float:
    """The share of an instruction's elements that its fusion needs.

    A fusion stores no intermediate result. It works back from each element of its output, so a
    gather of `max(x, 0)` reads as little of x as a gather of x does.
    """
    users = {other: inner for other, inner in fused.items() if name in inner.operands}
    if not users:  # the fusion's result
        return 1
    share = 0
    for user_name, user in users.items():
        if user.opcode in READS_A_PART and user.operands[0] == name:
            share += user.bytes() / fused[name].bytes()
        elif user.opcode in ELEMENTWISE:
            share += _share_needed(fused, user_name)
        else:
            return 1
    return min(share, 1)


if __name__ == "__main__":
    executable = compile_for_h100(sys.stdin.read())
    cost = Module(executable.hlo_modules()[0].to_string()).cost()
    print(json.dumps({**cost, "bytes": executable.get_compiled_memory_stats().temp_size_in_bytes}))
