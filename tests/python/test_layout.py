"""What each folder of the C source may include, as docs/internals.md describes it."""

import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Besides its own files, rapt.h and rules/. A file belongs to the longest of these that holds it.
GPU_BASE = ("src/core/", "src/gpu/base/")
FAMILY = (*GPU_BASE, "src/gpu/prim/", "src/gpu/side/", "src/gpu/persistent/")
FAMILY += ("src/gpu/families/portable/bias_gradient.h",)
PROGRAM = ("src/core/", "src/gpu/", "cli/cases/", "cli/commands.h")
MAY_INCLUDE = {
    "include/": (),
    "src/rules/": (),
    "src/core/": (),
    "src/cpu/": ("src/core/",),
    "src/gpu/": ("src/core/",),
    "src/gpu/base/": ("src/core/",),
    "src/gpu/driver/": GPU_BASE,
    "src/gpu/jit/": (*GPU_BASE, "src/gpu/driver/"),
    "src/gpu/tuning/": GPU_BASE,
    "src/gpu/prim/": ("tests/emulator/",),  # which stands in for the instructions
    "src/gpu/side/": (*GPU_BASE, "src/gpu/prim/"),
    "src/gpu/persistent/": (*GPU_BASE, "src/gpu/prim/"),
    "src/gpu/families/blackwell/": FAMILY,
    "src/gpu/families/brief/": FAMILY,
    "src/gpu/families/latent/": FAMILY,
    "src/gpu/families/lists/": FAMILY,
    "src/gpu/families/decode/": FAMILY,
    "src/gpu/families/hopper/": FAMILY,
    "src/gpu/families/portable/": FAMILY,
    "src/gpu/families/wide/": FAMILY,
    "cli/": PROGRAM,
    "cli/cases/": ("src/core/", "src/gpu/"),
    "cli/check/": PROGRAM,
    "cli/compile/": PROGRAM,
    "cli/tune/": (*PROGRAM, "cli/check/"),
    "python/native/": ("src/core/fields.",),
}
GENERATED = {name: f"src/{name}" for name in ("gpu/prim/wgmma_generated.h", "rules/generated.h")}
for _table in ("blackwell_checks", "blackwell_timings"):
    GENERATED[f"{_table}.inc"] = f"cli/tune/{_table}.tsv"


def includes_of(path):
    for name in re.findall(r'^#\s*include "(.+)"', path.read_text(), re.MULTILINE):
        roots = (path.parent, *(ROOT / root for root in ("include", "src", "cli", "tests")))
        found = [(root / name).resolve() for root in roots if (root / name).is_file()]
        yield str(found[0].relative_to(ROOT)) if found else GENERATED[name]


INCLUDES = {
    str(path.relative_to(ROOT)): list(includes_of(path))
    for folder in ("include", "src", "cli", "python/native")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".c", ".h", ".cu", ".def")
}


def folder_of(name):
    return max((folder for folder in MAY_INCLUDE if name.startswith(folder)), key=len)


def is_device_code(name):
    return "/device/" in name or name.startswith(("include/", "src/rules/", "src/gpu/prim/"))


def offences(is_allowed):
    assert len(INCLUDES) > 200
    pairs = ((name, other) for name, others in INCLUDES.items() for other in others)
    return [f"{name} includes {other}" for name, other in pairs if not is_allowed(name, other)]


def test_a_folder_includes_only_what_it_may():
    def is_allowed(name, other):
        folder = folder_of(name)
        return other.startswith(("include/", "src/rules/", folder, *MAY_INCLUDE[folder]))

    assert not offences(is_allowed)


def test_each_folder_of_the_gpu_back_end_has_a_rule():
    loose = {name for name in INCLUDES if folder_of(name) in ("src/gpu/", "cli/")}
    assert {str(Path(name).parent) for name in loose} == {"src/gpu", "cli"}


def test_device_code_includes_only_device_code():
    def is_allowed(name, other):
        return not is_device_code(name) or is_device_code(other) or other.startswith("tests/")

    assert not offences(is_allowed)


def test_no_files_or_folders_include_each_other():
    graphlib.TopologicalSorter(INCLUDES).prepare()
    folders = {folder: set() for folder in MAY_INCLUDE}
    for name, others in INCLUDES.items():
        product = (other for other in others if not other.startswith(("tests/", "cli/commands.h")))
        folders[folder_of(name)] |= set(map(folder_of, product)) - {folder_of(name)}
    graphlib.TopologicalSorter(folders).prepare()


def test_the_oracle_includes_no_rule():
    """A wrong rule would otherwise pass everywhere."""
    reached = [name for name in INCLUDES if re.match(r"cli/check/(oracle|verify)", name)]
    assert reached
    for name in reached:
        reached += [other for other in INCLUDES[name] if other not in reached]
    assert not [name for name in reached if name.startswith("src/rules/")]
