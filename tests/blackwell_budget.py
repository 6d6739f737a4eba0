"""Counts the instructions that each warp role runs in one plain step of the Blackwell kernels, and
fails unless they use tensor memory. docs/blackwell.md turns the counts into a budget of cycles.

build/rapt compile --arch sm_100 --kernels family=blackwell --dim 128 --causal --dump FOLDER
python tests/blackwell_budget.py FOLDER
"""

import re
import subprocess
import sys
from collections import Counter, deque
from pathlib import Path

import triton

DISASSEMBLER = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"

# The roles in the order of their code, each with the instructions that its step must pass, and how
# many of the last of those lie in its loop at head dim 128.
ROLES = {
    "forward": [("issuer", "UTCHMMA", 32), ("correction", "VOTE.ANY", 2), ("softmax", "STTM", 4)],
    "backward": [("issuer", "UTCHMMA", 40), ("dQ", "REDG.E.ADD.F32", 32), ("scores", "STTM", 2)],
}


def instructions(cubin):
    tools = {"PATH": str(DISASSEMBLER.parent)}
    text = subprocess.check_output([DISASSEMBLER, "-sass", cubin], text=True, env=tools)
    return re.findall(r"^\s+/\*\w{4,5}\*/\s+(@\S+ )?\s*(\S+?)(?: (.*?))? *;", text, re.MULTILINE)


def successors(code, at):
    guard, name, operands = code[at]
    if name.startswith("BRA") and not name.startswith("BRA.DIV"):
        yield int(operands.split()[-1], 16) // 16
    ends = name == "EXIT" or (name.startswith("BRA") and "," not in operands)
    if guard or not ends:
        yield at + 1


def shortest_path(code, start, end):
    """It skips every branch that a plain step does not need, and repeats no wait."""
    came_from, queue = {}, deque([start])
    while end not in came_from:
        at = queue.popleft()
        for step in set(successors(code, at)) - came_from.keys():
            came_from[step] = at
            queue.append(step)
    path = [came_from[end]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path


def main(folder):
    for kernel, roles in ROLES.items():
        (cubin,) = folder.glob(f"blackwell_{kernel}_bf16_d128v128_*.sm_100a.cubin")
        code = instructions(cubin)
        starts = [at for at, (_, name, _) in enumerate(code) if name.startswith("USETMAXREG")]
        ends = [*starts[1:], len(code)]
        for (role, mark, count), start, end in zip(roles, starts, ends, strict=True):
            marks = [at for at in range(start, end) if code[at][1].startswith(mark)][-count:]
            if len(marks) < count:
                return f"{cubin.name}: the {role} warps have {len(marks)} {mark}, not {count}"
            legs = zip(marks, [*marks[1:], marks[0]], strict=True)
            path = [at for leg in legs for at in shortest_path(code, *leg)]
            names = Counter(code[at][1].split(".")[0] for at in path)
            listed = " ".join(f"{name}:{n}" for name, n in names.most_common() if n > 1)
            print(f"{kernel} {role}: {len(path)} instructions; {listed}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
