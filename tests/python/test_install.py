"""pip installs from an sdist, a wheel and a git URL, used from outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rapt

ROOT = Path(__file__).parents[2]
# With the build tools that are already installed, so that nothing is downloaded.
OFFLINE = ("--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir")
# The checkout's own build has optimised these sources, which is most of the time that it takes.
QUICK = "--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0"

USE = """
import sys
sys.path.append({numpy_folder!r})
import numpy as np
import rapt
assert rapt.__file__.startswith(sys.prefix)
v = np.arange(4, dtype=np.float32).reshape(4, 1, 1)
print(rapt.__version__, rapt.attention(0 * v, v, v, causal=True).ravel().tolist())
"""


def run(*command, cwd):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, QUICK, source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_installs_and_runs(wheel, folder):
    prefix = folder / "an environment"
    venv.create(prefix)
    python = prefix / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", *OFFLINE, wheel, cwd=folder)
    script = USE.format(numpy_folder=str(Path(np.__file__).parents[1]))
    assert run(python, "-c", script, cwd=folder) == f"{rapt.__version__} [0.0, 0.5, 1.0, 1.5]\n"
    assert rapt.devices()[0].name in run(prefix / "bin/rapt", "info", cwd=folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("scikit_build_core", reason="building needs scikit-build-core")
    folder = tmp_path_factory.mktemp("wheel")
    script = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, folder, cwd=ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    return build_wheel(sdist, folder)


def test_the_wheel_of_the_sdist_installs(wheel, tmp_path):
    assert_installs_and_runs(wheel, tmp_path)


def test_the_wheel_holds_the_package_and_no_more(wheel):
    assert wheel.name.startswith(f"rapt_attention-{rapt.__version__}-cp310-abi3-")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    python = ROOT / "python"
    sources = [x for x in (python / "rapt").rglob("*") if x.is_file()]
    wanted = {str(x.relative_to(python)) for x in sources if x.suffix not in (".pyc", ".so")}
    wanted |= {f"rapt/bench/cases/{x.name}" for x in (ROOT / "bench").glob("*.tsv")}
    assert packed == wanted | {"rapt/_native.abi3.so", "rapt/bin/rapt"}


def test_the_extension_keeps_to_the_stable_abi(wheel):
    pytest.importorskip("abi3audit", reason="needs abi3audit")
    run(sys.executable, "-m", "abi3audit", "--strict", wheel, cwd=wheel.parent)


def test_the_extension_links_only_the_c_library():
    listing = run("readelf", "--dynamic", rapt._native.__file__, cwd=ROOT)
    needed = [line.split("[")[1] for line in listing.splitlines() if "(NEEDED)" in line]
    allowed = ("libc.", "libm.", "libdl.", "libpthread.", "ld-linux")
    assert needed and all(name.startswith(allowed) for name in needed)


@pytest.mark.slow
def test_a_git_url_installs(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    assert_installs_and_runs(build_wheel(f"git+{ROOT.as_uri()}", tmp_path), tmp_path)


def test_our_dlpack_declarations_match_the_real_header(tmp_path):
    import torch

    include = Path(torch.__file__).parent / "include"
    assert (include / "ATen/dlpack.h").exists()
    source = Path(__file__).with_name("dlpack_layout.c")
    run("cc", "-fsyntax-only", f"-I{include}", f"-I{ROOT / 'python'}", source, cwd=tmp_path)
