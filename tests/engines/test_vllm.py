"""vLLM on Rapt gives the tokens that transformers gives with eager attention."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers

import rapt

NEW_TOKENS = 12
STORY = "The river had risen in the night, and by morning the lower fields lay under water. " * 3
PROMPTS = [STORY + "The farmer", "The capital of France is", STORY + "Nobody had moved the"]
# A step takes fewer tokens than a prompt has, so prefill is chunked and mixed with decoding.
SETTINGS = {
    "attention_backend": "CUSTOM",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 128,
    "max_num_batched_tokens": 40,
    "max_num_seqs": 4,
    "block_size": 16,
    "dtype": "float32",
}
TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TINY_PROMPTS = [[3 + i * i % 61 for i in range(length)] for length in (70, 5, 33)]


def downloaded(name, *more):
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", *more]
    paths = [huggingface_hub.hf_hub_download(name, file) for file in files]
    return os.path.dirname(paths[0])


@contextlib.contextmanager
def engine(folder, **changes):
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM would import itself again, in a new process, to inspect each model's class.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f, *_: f()):
        llm = vllm.LLM(str(folder), **SETTINGS | changes)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, prompts):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]


def eager_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )


def eager_tokens(folder, prompts):
    model, settings = eager_model(folder), {"do_sample": False, "eos_token_id": None}
    rows = [
        model.generate(torch.tensor([x]), max_new_tokens=NEW_TOKENS, **settings) for x in prompts
    ]
    return [row[0, -NEW_TOKENS:].tolist() for row in rows]


@pytest.fixture(scope="module")
def smollm():
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer(PROMPTS).input_ids
    return folder, prompts, eager_tokens(folder, prompts)


@pytest.fixture
def calls(monkeypatch):
    seen, forward = [], rapt.forward

    def spy(q, k, v, **options):
        seen.append({"cache_type": k.dtype, **options})
        return forward(q, k, v, **options)

    monkeypatch.setattr(rapt, "forward", spy)
    return seen


def test_chunked_prefill_and_prefix_caching(smollm, calls):
    folder, prompts, expected = smollm
    prefix = {"rapt_shared_prefix": 48}  # which the second prompt lacks
    with engine(folder, enable_prefix_caching=True, additional_config=prefix) as llm:
        assert tokens_of(generate(llm, prompts)) == expected
        again = generate(llm, prompts)
    assert tokens_of(again) == expected and again[0].num_cached_tokens >= 48
    assert calls and max(options["max_q_length"] for options in calls) == 40
    assert {options["shared_prefix"] for options in calls} == {48}


def saved(folder, kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


GEMMA = {
    "sliding_window": 8,
    "attn_logit_softcapping": 2.0,
    "head_dim": 32,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize(
    ("kind", "changes", "option"),
    [
        ("gemma2", GEMMA, "window"),
        ("bloom", {}, "alibi_slopes"),
        ("granite_swa", {"sliding_window": 8, "num_key_value_heads": 2}, "sinks"),
    ],
)
def test_windows_softcap_alibi_and_sinks(tmp_path, calls, kind, changes, option):
    folder = saved(tmp_path, kind, **changes)
    with engine(folder, skip_tokenizer_init=True) as llm:
        assert tokens_of(generate(llm, TINY_PROMPTS)) == eager_tokens(folder, TINY_PROMPTS)
    assert any(options.get(option) is not None for options in calls)


DEEPSEEK = {
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 512, "v_head_dim": 32},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "first_k_dense_replace": 2},
}


def test_latent_attention(tmp_path, calls):
    folder = saved(tmp_path, "deepseek_v3", **DEEPSEEK)
    with engine(folder, skip_tokenizer_init=True) as llm:
        assert tokens_of(generate(llm, TINY_PROMPTS)) == eager_tokens(folder, TINY_PROMPTS)
    # Decoding over the cache, a prompt's new tokens, and its earlier chunks.
    kinds = {("page_table" in options, options.get("causal", False)) for options in calls}
    assert kinds == {(True, True), (False, True), (False, False)}


@torch.no_grad()
def test_an_fp8_cache(smollm, calls):
    """Rounding may change a close choice, so each token need only be nearly the likeliest."""
    folder, prompts, _ = smollm
    with engine(folder, dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        found = tokens_of(generate(llm, prompts))
    assert {options["cache_type"] for options in calls} == {torch.float8_e4m3fn}
    model = eager_model(folder)
    for prompt, tokens in zip(prompts, found, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        assert (logits.amax(-1) - logits[range(NEW_TOKENS), tokens]).max() < 1


@torch.no_grad()
def test_an_encoder(calls):
    folder = downloaded(
        "sentence-transformers/all-MiniLM-L6-v2", "modules.json", "1_Pooling/config.json"
    )
    with engine(folder, runner="pooling", max_num_batched_tokens=128) as llm:
        got = torch.tensor([x.outputs.embedding for x in llm.embed(PROMPTS, use_tqdm=False)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    means = [model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in PROMPTS]
    torch.testing.assert_close(got, torch.nn.functional.normalize(torch.cat(means)))
    assert calls and not any(options["causal"] for options in calls)


@torch.no_grad()
def test_cross_attention(calls):
    """The second sound is encoded while the first is being decoded."""
    import vllm

    more = ["preprocessor_config.json", "generation_config.json"]
    folder = downloaded("openai/whisper-tiny", *more)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, attn_implementation="eager"
    )
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompt = processor.tokenizer(start, add_special_tokens=False).input_ids
    sounds = [(torch.arange(16000) * pitch).sin().numpy() for pitch in (0.05, 0.4)]
    requests = [{"prompt": start, "multi_modal_data": {"audio": (x, 16000)}} for x in sounds]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with engine(folder, max_num_batched_tokens=1600, kv_cache_memory_bytes=128 << 20) as llm:
        results = llm.generate(requests, greedy, use_tqdm=False)
    for sound, result, tokens in zip(sounds, results, tokens_of(results), strict=True):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=torch.tensor([prompt + tokens[:-1]])).logits
        best = logits[0, -4:].log_softmax(-1).max(-1)
        assert best.indices.tolist() == tokens
        total = best.values.sum().item()
        assert result.outputs[0].cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert {options["causal"] for options in calls} == {True, False}


def test_what_rapt_lacks_is_refused_by_vllm():
    from vllm.platforms.interface import DeviceCapability

    from rapt.engines.vllm import RaptBackend

    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 16}
    usual |= {"has_sink": True, "use_per_head_quant_scales": True, "attn_type": "encoder_decoder"}
    usual |= {"use_mla": False, "use_sparse": False, "use_mm_prefix": True}
    usual |= {"use_dcp": True, "use_batch_invariant": True, "use_non_causal": True}
    usual["device_capability"] = DeviceCapability(8, 0)
    assert RaptBackend.validate_configuration(**usual) == []
    lacking = dict.fromkeys(["use_mla", "use_sparse", "use_rswa", "use_pcp"], True)
    lacking |= {"head_size": 576, "dtype": torch.float32, "kv_cache_dtype": "fp8_e5m2"}
    for name, value in lacking.items():
        assert RaptBackend.validate_configuration(**usual | {name: value}), name


def ask(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=300) as response:
        return response.read()


def test_the_server(smollm, tmp_path, monkeypatch):
    """The engine runs in a process of its own, which must find the plugin too."""
    folder, prompts, expected = smollm
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    for name, value in (SETTINGS | {"host": "127.0.0.1", "port": port}).items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    log, deadline = tmp_path / "log", time.monotonic() + 900
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with open(log, "w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        answer = json.loads(ask(port, "/v1/completions", body | {"return_token_ids": True}))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert [choice["token_ids"] for choice in answer["choices"]] == expected
