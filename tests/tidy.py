"""Runs clang-tidy on the host code of a configured build, and on one variant of each kernel.

usage: tidy.py CLANG_TIDY BUILD JOBS [PATH_PREFIX...]

The kernels' defines come from build/rapt.
"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RAPT = ROOT / "build" / "rapt"
KERNEL_FLAGS = [
    *("-xc++", "-std=c++17", "--target=nvptx64", "-nostdinc", "-Wno-unknown-pragmas"),
    *("-include", ROOT / "tests/nvrtc_builtins.h"),
    *(
        f"-I{ROOT / name}"
        for name in ("include", "src", "src/gpu/prim/freestanding", "build/generated")
    ),
]
# It takes defines that happen to be equal for a slip.
KERNEL_CHECKS = "--checks=-misc-redundant-expression"
# For the kernels that no built-in case uses.
RARE_CASES = (
    "--dim 128 --kernels family=blackwell",
    "--passes bwd --bias 1xHxQxK",
    "--passes fwd --heads 64 --heads-kv 1 --len-q 1 --len-k 4096",
    "--batch 4096 --len 16",
    "--batch 4096 --len 49 --dim 32 --bias 1xHxQxK",
    "--indices 4 --kernels family=portable",
    "--indices 4 --key-block 64",
    "--passes fwd --splits 4 --kernels family=portable",
    "--passes fwd --tangents",
    "--passes bwd --dim 512 --kernels family=wide",
    "--passes bwd --dim 256 --kernels family=wide",
)
FUNCTIONS = "--score-mod score*t[h] --mask-mod kv_idx<=q_idx --captured t:fp32:8:grad"
# No plan has this kernel.
MERGE = {"gpu/side/device/merge.cu": ["-DPART_TYPE=1", "-DOUT_TYPE=3"]}


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()


def host_units(build):
    """A file that several targets share is checked once for each instruction set."""
    units = {}
    for unit in json.loads((build / "compile_commands.json").read_text()):
        path, words = Path(unit["file"]), shlex.split(unit["command"])
        flags = [w for w in words[1 : words.index("-o")] if not w.startswith(("-fsan", "-fno-san"))]
        if build not in path.parents:
            units[(path, *(flag for flag in flags if flag.startswith("-m")))] = (path, flags)
    return list(units.values())


def print_functions(build):
    """Puts rules/generated.h where the kernels that need functions find it."""
    folder = build / "functions" / "rules"
    output(RAPT, "compile", "--arch=sm_80", "--match=reads*", "--dump", folder, *FUNCTIONS.split())
    for header in folder.glob("reads*.h"):
        header.replace(folder / "generated.h")
    return f"-I{folder.parent}"


def kernel_units(build):
    includes = print_functions(build)
    cases = {json.loads(line)["flags"] for line in output(RAPT, "check", "--list", "--json")}
    defines = dict(MERGE)
    for flags in (*sorted(cases), *RARE_CASES, FUNCTIONS):
        archs = "sm_100" if "blackwell" in flags else "sm_90,sm_80"
        command = ("compile", f"--arch={archs}", "--list", "--verbose", *shlex.split(flags))
        for line in output(RAPT, *command):
            _, _, source, *options = line.split()
            defines.setdefault(source, [option for option in options if option.startswith("-D")])
    for path in sorted(ROOT.glob("src/gpu/**/*.cu")):
        if (found := defines.get(str(path.relative_to(ROOT / "src")))) is not None:
            yield path, [*KERNEL_FLAGS, includes, *found]
        else:
            print(f"not checked, as no built-in case uses it: {path.relative_to(ROOT)}")


def main(tidy, build, jobs, *prefixes):
    def findings(unit):
        path, flags = unit
        checks = [KERNEL_CHECKS] if path.suffix == ".cu" else []
        command = [tidy, "--quiet", *checks, path, "--", *flags]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        return (run.stdout or run.stderr) if run.returncode else ""

    units = [*host_units(Path(build).resolve()), *kernel_units(Path(build))]
    units = [unit for unit in units if str(unit[0].relative_to(ROOT)).startswith(prefixes or "")]
    with ThreadPoolExecutor(int(jobs)) as pool:
        reports = [text for text in pool.map(findings, units) if text]
    print(*dict.fromkeys(reports), f"clang-tidy: findings in {len(reports)} of {len(units)} files")
    return 1 if reports else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
