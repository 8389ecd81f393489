"""Cuts the assembly of an AMD kernel into its blocks, with the loops that LLVM notes in comments."""

import re
from dataclasses import dataclass, field

_BLOCK = re.compile(r"\.L(BB\d+_\d+):|; %bb\.\d+:")


@dataclass
class Block:
    label: str | None
    loops: list[str] = field(default_factory=list)  # the labels of those that hold it, the outermost first
    instructions: list[str] = field(default_factory=list)


def blocks(assembly: str) -> list[Block]:
    found, parents, innermost = [Block(None)], dict[str, str](), dict[int, str]()
    for line in assembly.partition(".Lfunc_end")[0].splitlines():
        if start := _BLOCK.match(line):
            found.append(Block(start[1]))
        code, _, comment = line.partition(";")
        block = found[-1]
        if re.match(r"\s+[a-z]", code):
            block.instructions.append(code.strip())
        elif member := re.search(r"in Loop: Header=(\w+)", comment):
            innermost[len(found) - 1] = member[1]
        elif block.label and (parent := re.search(r"Parent Loop (\w+)", comment)):
            parents[block.label] = parent[1]
        elif block.label and "Loop Header" in comment:
            innermost[len(found) - 1] = block.label
    for index, loop in innermost.items():
        loops = found[index].loops = [loop]
        while loops[0] in parents:
            loops.insert(0, parents[loops[0]])
    return found
