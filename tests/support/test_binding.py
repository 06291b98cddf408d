"""The ctypes mirrors have the layout of the structs that they mirror."""

import ctypes
import subprocess

from binding import ARGS
from processes import ROOT


def layout_errors(structures):
    lines = ["#include <cstddef>", *(f'#include "{h}"' for h in ROOT.glob("cc/core/*_args.h"))]
    for structure in structures:
        name = f"normops::{structure.__name__}"
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});")
        for key, member in structure.spellings.items():
            field = getattr(structure, key)
            lines.append(f"static_assert(offsetof({name}, {member}) == {field.offset});")
            lines.append(f"static_assert(sizeof({name}::{member}) == {field.size});")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{ROOT}", "-xc++", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def test_every_mirror():
    assert not layout_errors(ARGS.values())


def test_two_swapped_members_are_found():
    *others, weights, out = ARGS["pull"]._fields_
    members = {"_fields_": [*others, out, weights], "spellings": ARGS["pull"].spellings}
    assert "static assertion" in layout_errors([type("PullArgs", (ctypes.Structure,), members)])
