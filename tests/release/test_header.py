"""Today's library against the released header."""

import re
import shutil

import pytest

from released import BUILD, HERE, RELEASE, ROOT, run

RELEASED = (RELEASE / "rapt.h").read_text()
FUNCTIONS = re.findall(r"^(?!static|typedef)\w[\w *]*\b(rapt_\w+)\(", RELEASED, re.M)
CONSTANTS = set(re.findall(r"\b(RAPT_(?!VERSION|MAX)[A-Z0-9_]+) =", RELEASED))
LIMITS = re.findall(r"#define (RAPT_MAX\w+)", RELEASED)


def without_comments(header):
    return re.sub(r"/\*.*?\*/", "", header, flags=re.S)


def without_new_fields(header):
    """A struct that starts with its size may grow at the end, so that part is cut off."""
    growing = r"typedef struct (\w+) \{\s*size_t struct_size;[^}]*?(\w+)(?:\[\d+\])?;\s*\}"
    for struct, last in re.findall(growing, without_comments(RELEASED)):
        header = re.sub(rf"(struct {struct} \{{[^}}]*?\b{last}(\[\d+\])?;)[^}}]*", r"\1", header)
    return header


def probe(header, folder):
    """A library with a variable of each function's type, and one as long as each constant."""
    folder.mkdir()
    (folder / "rapt.h").write_text(without_new_fields(without_comments(header)))
    lines = ['#include "rapt.h"', *(f"__typeof__({name}) *at_{name};" for name in FUNCTIONS)]
    lines += [f"char (*constant_{name})[{name} + 1];" for name in sorted(CONSTANTS)]
    (folder / "probe.c").write_text("\n".join(lines))
    run("cc", "-g", "-shared", "-fPIC", "-o", folder / "probe.so", folder / "probe.c")
    return folder / "probe.so"


@pytest.mark.skipif(not shutil.which("abidiff"), reason="abidiff is not installed")
def test_types_and_constants_are_unchanged(tmp_path):
    today = (ROOT / "include/rapt.h").read_text()
    run("abidiff", "--redundant", probe(RELEASED, tmp_path / "old"), probe(today, tmp_path / "new"))


def test_fields_keep_their_names_and_places(tmp_path):
    """abidiff takes a renamed field for harmless, but a program that names it no longer builds."""
    values = [*sorted(CONSTANTS), *(f"(size_t)({name} > 0)" for name in LIMITS)]
    for struct, body in re.findall(r"struct (\w+) \{([^}]*)\}", without_comments(RELEASED)):
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            values += [f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})"]
    prints = "".join(f'printf("{value} %zu\\n", (size_t){value});\n' for value in values)
    source = tmp_path / "places.c"
    source.write_text(f"#include <rapt.h>\n#include <stdio.h>\nint main(void) {{\n{prints}}}")
    places = []
    for folder in (RELEASE, ROOT / "include"):
        run("cc", "-I", folder, "-o", tmp_path / "places", source)
        places.append(run(tmp_path / "places").splitlines())
    assert places[1] == places[0]


def test_every_function_is_exported_under_the_same_soname():
    assert len(FUNCTIONS) == 12
    assert set(FUNCTIONS) <= set(run("nm", "-D", "--defined-only", BUILD / "librapt.so").split())
    assert "[librapt.so.0]" in run("readelf", "-d", BUILD / "librapt.so")


@pytest.mark.parametrize("header", [RELEASE, ROOT / "include"], ids=["released", "rebuilt"])
def test_a_program_of_the_release_runs(tmp_path, header):
    program = tmp_path / "program"
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lrapt", "-lm"]
    run("cc", "-Wall", "-Werror", "-I", header, "-o", program, HERE / "program.c", *libraries)
    run(program, RELEASE / "small.pack")
