"""Runs the real engines on the CPU. `make test-engines` installs them and puts them on the path."""

import os
import sys
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "python"))

os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # the engines' small compiled helpers would take a minute
    # Without these, vLLM opens a socket towards a public address to learn its own.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """Declares pyproject.toml's entry points, as installing Rapt does, and the tests' platform."""
    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"][
        "entry-points"
    ]
    groups["vllm.platform_plugins"] = {"test_cpu": "cpu_platform:plugin"}
    site = tmp_path_factory.mktemp("site")
    folder = site / "rapt_plugins-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: rapt-plugins\nVersion: 0\n")
    with open(folder / "entry_points.txt", "w") as file:
        for group, entries in groups.items():
            print(
                f"[{group}]",
                *(f"{name} = {to}" for name, to in entries.items()),
                sep="\n",
                file=file,
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("VLLM_CACHE_ROOT", str(site / "cache"))
        patch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(HERE)]), prepend=os.pathsep)
        yield
