"""The manual's examples run, its commands parse, and what it refers to exists."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rapt.bench._cases import _program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def run(*command, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode and "OSError" in done.stderr and "huggingface" in done.stderr:
        pytest.skip("the example's model cannot be downloaded")
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


@pages_with("python")
def test_the_python_examples_run(page, tmp_path):
    script = "\n".join(blocks(page, "python"))
    (tmp_path / "example.py").write_text(script)
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run(sys.executable, *ranks * ("torchrun" in script), "example.py", folder=tmp_path)


@pages_with("sh")
def test_the_program_takes_the_commands(page, tmp_path):
    """With --help last, it reads the flags and stops."""
    for block in blocks(page, "sh"):
        for command in re.findall(
            r"(?:^|build/)rapt ((?:check|bench|tune|compile).*)", block, re.M
        ):
            words = shlex.split(command.removesuffix("\\"), comments=True)
            run(_program(), *words, "--help", folder=tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_each_guarantee_names_a_test_that_exists():
    tables = re.findall(r"\| Test \|\n((?:\|.*\n)+)", (ROOT / "docs/guarantees.md").read_text())
    cells = [row.split("|")[-2] for table in tables for row in table.splitlines()]
    named = set(re.findall(r"`(\w+)`", " ".join(cells)))
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert len(named) > 25
    assert named - set(re.findall(r"^def test_(\w+)", sources, re.M)) == set()
