"""rapt.compat.install() and the shim distribution. Both change a process for good, so each test
runs in a new one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SHIM = TESTS.parents[1] / "shim"

IMPORTS = """
import importlib.metadata
import importlib.util

for name in ("flash_attn_3", "flash_attn"):  # diffusers' probe, which precedes any import
    assert importlib.util.find_spec(name) and importlib.metadata.version(name).endswith("+rapt")

import flash_attn_3.flash_attn_interface
import flash_attn
from flash_attn.bert_padding import unpad_input
from flash_attn.cute import flash_attn_func as fourth
from flash_attn.flash_attn_interface import _flash_attn_forward, _wrapped_flash_attn_backward
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_interface import flash_attn_func as third
from rapt.compat import fa2, fa3, fa4

assert flash_attn.flash_attn_func is fa2.flash_attn_func
assert (third, fourth) == (fa3.flash_attn_func, fa4.flash_attn_func)
assert flash_attn_3.flash_attn_interface._flash_attn_forward is fa3._flash_attn_forward
assert flash_attn.__version__ == "2.8.4"
assert importlib.metadata.version("flash_attn") == "2.8.4+rapt"
try:
    import flash_attn.losses
except ModuleNotFoundError:
    print("done")
"""

MODELS = """
import torch
import transformers
from transformers.utils import is_flash_attn_2_available
from model_checks import assert_matches_eager, batch_of, causal_lm, use
import rapt.compat

is_flash_attn_2_available()  # transformers remembers the answer
rapt.compat.install()
rapt.compat.install()
device = "cuda" if torch.cuda.is_available() else "cpu"
for version in "234":
    for layout in ("full", "left"):
        model = causal_lm("gemma2", device)
        assert_matches_eager(model, *batch_of(layout, device), f"flash_attention_{version}")

model, prompts = causal_lm("llama", device), [list(range(2, 20)), [5, 6, 7]]
alone = [model.generate(torch.tensor([x], device=device), max_new_tokens=4) for x in prompts]
together = use(model, "flash_attention_2").generate_batch(
    prompts,
    generation_config=transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1),
    continuous_batching_config=transformers.ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=64
    ),
)
assert [x.generated_tokens for x in together.values()] == [x[0, -4:].tolist() for x in alone]
"""


def python(*arguments, path=TESTS):
    paths = [str(path), *filter(None, sys.path)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_install_redirects_imports_and_transformers():
    pytest.importorskip("transformers")
    run = python("-c", MODELS + IMPORTS)
    assert run.stdout == "done\n", run.stderr


def test_install_refuses_once_the_original_is_imported(tmp_path):
    (tmp_path / "flash_attn.py").touch()
    run = python("-c", "import flash_attn, rapt.compat; rapt.compat.install()", path=tmp_path)
    assert "RuntimeError: flash_attn is already imported" in run.stderr


def test_the_shim_distribution_needs_no_call(tmp_path):
    pytest.importorskip("scikit_build_core")
    build = "import os, sys, scikit_build_core.build as backend; os.chdir(sys.argv[1])"
    run = python("-c", f"{build}; backend.build_wheel(sys.argv[2])", SHIM, tmp_path)
    assert run.returncode == 0, run.stderr
    (wheel,), site = tmp_path.glob("*-py3-none-any.whl"), tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")
    before = "import importlib.metadata as m; assert m.version('flash-attn') == '2.8.4+rapt'"
    run = python("-c", before + IMPORTS, path=site)
    assert run.stdout == "done\n", run.stderr
