"""Every model type of transformers matches eager attention, padded and packed, or is refused."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

WALK = Path(__file__).with_name("model_walk.py")


def walk(*model_types):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, str(WALK), *model_types]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return dict(json.loads(line) for line in run.stdout.splitlines())


def outcome(verdicts):
    """The worst of a model type's verdicts, leaving out the checks that eager could not run."""
    kinds = {verdict.split(":")[0] for verdict in verdicts.values()}
    return next(
        (kind for kind in ("FAILED", "refused", "matched") if kind in kinds), "no reference"
    )


def test_one_model_of_each_kind():
    expected = {
        "llava": "matched",  # two towers
        "sam_vision_model": "matched",  # a table of attention classes
        "deepseek_v32": "matched",  # an indexer, which reads only cu_seq_lens_q
        "moonshine_streaming_encoder": "matched",  # a window that eager attention does not apply
        "jamba": "refused",  # recurrent layers, under packing
        "sam3_lite_text_text_model": "refused",  # a Conv2d along the tokens, under packing
    }
    found = walk(*expected)
    assert {name: outcome(verdicts) for name, verdicts in found.items()} == expected, found


@pytest.mark.slow
def test_every_model_type():
    found = walk()
    counts = collections.Counter(map(outcome, found.values()))
    print(dict(counts))
    assert not {name: x for name, x in found.items() if outcome(x) == "FAILED"}
    assert counts["no reference"] < len(found) / 4, "too few tiny models run, even with eager"
