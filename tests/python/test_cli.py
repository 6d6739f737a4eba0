"""The `rapt` program, as a user runs it."""

import json
import os
import shlex
import subprocess

import pytest

from rapt.bench._cases import FOLDER, _program

CLEAN = "name\tbatch\tlen_q\tdropout\tmask\nsmall\t2\t1024\t0.25\tcausal\nlarge\t1\t4096\t0\tnone\n"
TUNING = (
    "rapt-tuning 1\n"
    "arch pass type mask layout features dim_qk dim_v group heads len_q len_k settings\n"
)


def rapt(*words, **variables):
    command = [_program(), *map(str, words)]
    env = os.environ | variables
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, env=env)


def lines(*words):
    run = rapt(*words, "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.fixture
def save(tmp_path):
    def write(contents, name="cases"):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


def test_built_in_cases_pass_on_the_cpu():
    results = lines("check", "--device", "cpu")
    assert len(results) > 80
    assert {result["result"] for result in results} == {"ok"}


def test_sampled_rows_show_the_error_that_all_rows_do():
    case = ("check", "--device", "cpu", "--heads", 2, "--len", 2000, "--causal")
    for some, every in zip(lines(*case), lines(*case, "--every-row"), strict=True):
        assert (some["sampled"], every["sampled"]) == (True, False)
        assert some["errors"] == pytest.approx(every["errors"], rel=0.25)


def test_bench_compares_settings_and_goes_on_after_a_refusal():
    settings = ["family=generic", "no_such=1", ""]
    flags = [f"--kernels={text}" for text in settings]
    run = rapt("bench", "--device=cpu", "--len=64", "--passes=fwd", "--quick", "--json", *flags)
    results = {line["settings"]: line for line in map(json.loads, run.stdout.splitlines())}
    assert [results[text]["result"] for text in settings] == ["ok", "refused", "ok"]
    assert "generic" in results["family=generic"]["kernels"]
    assert 0 < results[""]["fastest"] <= results[""]["seconds"] <= results[""]["slowest"]
    assert run.returncode == 1


@pytest.mark.parametrize(
    ("flags", "pairs"),
    [
        ("--len 10", 100),
        ("--len 10 --causal", 55),
        ("--len-q 2 --len-k 10 --causal", 19),
        ("--len-q 2 --len-k 10 --mask causal-top-left", 3),
        ("--len 10 --causal --window 1", 19),
        ("--lens 3/4x2 --causal", 26),
    ],
)
def test_work_counts_visible_pairs(flags, pairs):
    listed = lines("bench", "--list", "--heads=3", "--dim=8", "--dim-v=4", *flags.split())
    assert [line["flops"] for line in listed] == [2 * pairs * 3 * 12, 2 * pairs * 3 * 32]


def test_printed_flags_give_the_same_case():
    for line in lines("check", "--list")[::3]:
        assert lines("check", "--list", *shlex.split(line["flags"]))[0]["flags"] == line["flags"]


def test_functions_are_checked_and_printed_as_text():
    case = ("check", "--device", "cpu", "--len", 200, "--heads", 2)
    case += ("--score-mod", "tanh(score) * gain + t[h][q_idx - kv_idx + 199] /* it's $HOME */")
    case += ("--mask-mod", "docs[q_idx] == docs[kv_idx]")
    case += ("--captured", "t:bf16:2x399/docs:i64:200/gain=1.5")
    first = lines(*case)
    assert [result["result"] for result in first] == ["ok", "ok"]
    assert lines("check", *shlex.split(first[0]["flags"])) == first


def test_only_selects_by_name_group_and_pass():
    listed = lines("bench", "--list", FOLDER / "scorecard.tsv", "--only", "fp8,d64-1k*:bwd")
    assert [f"{line['name']} {line['pass']}" for line in listed] == [
        "d64-1k bwd",
        "d64-1k-causal bwd",
        "fp8-d128 fwd",
        "fp8-d128-causal fwd",
        "fp8-d256 fwd",
    ]


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte-order-mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "commas": CLEAN.replace("\t", ",").replace("1024", '"1,024"'),
    "semicolons": CLEAN.replace("\t", ";").replace("0.25", "0,25"),
    "spaces": CLEAN.replace("\t", "   ").replace("4096", "4k"),
    "letter-case": CLEAN.replace("len_q", "Len Q").replace("causal", "CAUSAL"),
    "title-and-blanks": "My shapes\n\n" + CLEAN.replace("\n", "\n\t\t\n"),
    "remarks": CLEAN.replace("mask\n", "mask\tNotes\n").replace("none", "none\tslow"),
    "markdown": "```\n" + CLEAN.replace("\t", " | ").replace("mask\n", "mask\n--|--\n") + "```",
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(save, form):
    assert lines("bench", "--list", save(SAVED[form])) == lines("bench", "--list", save(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4096", "4.096", 'line 3: len_q is "4.096"'),
        ("0.25", "1,000", 'line 2: dropout is "1,000"'),
        ("\t2\t", "\t\t", "line 2: batch is missing"),
        ("causal", "casual", 'line 2: mask is "casual", but must be from: none causal'),
        ("dropout", "droput", 'line 1: column "droput" is no key'),
        ("dropout", "len", "line 1: there are two columns"),
        ("none", "none\tmore", "line 3: there are 6 fields under 5 columns"),
    ],
)
def test_bad_files_name_the_line_and_the_cause(save, old, new, message):
    run = rapt("check", save(CLEAN.replace(old, new)))
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("chek", '"chek" is not a command'),
        ("bench", "give a file of cases"),
        ("check --lenght 5", "--lenght is not an option"),
        ("check --rounds 3", "--rounds is not an option"),
        ("check --len", "--len needs a value"),
        ("check --only nothing", "matches no case"),
        ("check --device tpu", "must be cpu, cuda or hip"),
        ("check --block-q 64", "need block_mask"),
        ("check no-such-file", "cannot open no-such-file"),
        ("bench --len 8 --rounds 0", "whole number from 1"),
        ("tune --len 8", "give -o FILE"),
    ],
)
def test_bad_command_lines(words, message):
    run = rapt(*words.split())
    assert run.returncode == 2
    assert message in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--heads 4 --heads-kv 3", "does not divide"),
        ("--batch 1000 --heads 1000 --len 4k --dim 128", "more memory than there is"),
    ],
)
def test_impossible_cases_fail_with_the_cause(words, message):
    run = rapt("check", "--device=cpu", *words.split())
    assert run.returncode == 1
    assert message in run.stdout


def test_names_stay_text_in_json():
    name = 'a "b" \\ %s é'
    assert lines("check", "--list", "--name", name)[0]["name"] == name


def test_info_reports_the_machine_and_a_bad_setting(save):
    run = rapt("info")
    assert run.returncode == 0
    assert all(word in run.stdout for word in ("cpu:0", "generic", "compiler:", "cache:"))
    run = rapt("info", RAPT_TUNING=str(save("nonsense")))
    assert run.returncode == 1
    assert "not a tuning file" in run.stderr


def entries(*rows):
    row = "gfx942 fwd fp32 none dense none 40 40 any any {} any {}\n"
    return TUNING + "".join(row.format(*cells) for cells in rows)


def shown(path):
    return sorted(
        tuple(line.split()[10::2]) for line in rapt("tune", "show", path).stdout.splitlines()[1:]
    )


def test_merge_lets_the_later_file_win(save, tmp_path):
    first = save(entries(("1..8", "stages=1"), ("9..16", "stages=1")), "first")
    second = save(entries(("9..16", "stages=2")), "second")
    assert rapt("tune", "merge", first, second, "-o", tmp_path / "both").returncode == 0
    assert shown(tmp_path / "both") == [("1..8", "stages=1"), ("9..16", "stages=2")]


def test_merge_replaces_nothing_but_a_tuning_file(save):
    other = save(CLEAN)
    assert rapt("tune", "merge", save(entries(), "first"), "-o", other).returncode == 1
    assert other.read_text() == CLEAN


def test_prune_drops_only_what_changes_no_plan(save):
    idle = [("1..8", "stages=2"), ("500..600", "tuned=0")]
    needed = [
        ("1..128", "stages=2"),
        ("17..32", "tuned=0"),  # an exception to the wide entry
        ("33..64", "stages=2"),  # without it, the next would take some of its shapes
        ("60..100", "stages=1"),
    ]
    path = save(entries(*idle, *needed))
    assert "2 dropped" in rapt("tune", "prune", path).stdout
    assert shown(path) == sorted(needed)


def test_the_cpu_is_not_tuned(tmp_path):
    run = rapt("tune", "--device=cpu", "--len=8", "-o", tmp_path / "tuning")
    assert run.returncode == 1
    assert "only GPU kernels" in run.stderr
    assert not (tmp_path / "tuning").exists()


ENTRY = "sm_90 fwd 16bit any any any 64 64 any any any any "


def test_flags_need_suit_only_the_chosen_cases(save):
    assert {row["group"] for row in lines("check", "--only", "core", "--len", 64, "--list")} == {
        "core"
    }
    run = rapt("check", "--only", "ragged", "--len", 64, "--list")
    assert run.returncode == 2 and "more than the 64 tokens" in run.stderr
    broken = save("name len_q extra\ngood 8 -\nbad 8 lens=9\n")
    assert "line 3" in rapt("check", broken, "--only", "good", "--list").stderr


def test_different_cases_get_different_default_names(save):
    long_lists = [f"lengths_k={'/'.join(str(i % n) for i in range(120))}" for n in (7, 9)]
    extras = ["-", "window=3", "softcap=5", "kernels=family=generic", *long_lists]
    rows = [f"120\t64\t{extra}" for extra in extras] + ["1\t8\t-"]
    path = save("\n".join(["batch\tlen\textra", *rows]))
    names = [row["name"] for row in lines("check", path, "--passes", "fwd", "--list")]
    assert len(set(names)) == len(rows)
    assert names[1] == "b120-h8-64x64-d64+window=3" and names[-1] == "b1-h8-8x8-d64"
    for name in names:
        assert len(lines("check", path, "--passes", "fwd", "--list", "--only", name)) == 1
    assert len(lines("check", path, "--list", "--only", "b120-h8-64x64-d64:fwd")) == len(extras)


def test_a_family_that_no_machine_has_is_an_error(save):
    in_a_file = [save("len extra\n8 -\n8 kernels=family=hoper\n")]
    for words in (["--len", 8, "--kernels", "", "--kernels", "family=hoper"], in_a_file):
        run = rapt("check", *words)
        assert run.returncode == 2 and "family=hoper" in run.stderr
    absent = ["--kernels", "family=hopper", "--kernels", "family=neon", "--kernels", "family=amx"]
    assert rapt("check", "--device", "cpu", "--len", 8, "--kernels", "", *absent).returncode == 0


@pytest.mark.parametrize("settings", ["family=hoper", "tile_kk=64", "family=portable tile_k=64"])
def test_a_mistyped_setting_in_a_tuning_file_is_named(save, settings):
    path = save(TUNING + ENTRY + settings)
    for run in (rapt("tune", "show", path), rapt("info", RAPT_TUNING=str(path))):
        assert run.returncode == 1
        assert "family=hoper" in run.stderr or "sets tile_k" in run.stderr


def test_a_table_can_be_written_to_a_pipe(save):
    run = rapt("tune", "merge", save(TUNING + ENTRY + "tile_k=64"), "-o", "/dev/stdout")
    assert run.stdout.split() == (TUNING + ENTRY + "tile_k=64").split()


def test_saving_follows_links_and_keeps_the_mode(save, tmp_path):
    real = save(TUNING + ENTRY + "tile_k=64", "real")
    other = save(TUNING + ENTRY.replace("fwd", "bwd") + "stages=2")
    real.chmod(0o660)
    (tmp_path / "inner").mkdir()
    link, dangling = tmp_path / "inner/link", tmp_path / "inner/dangling"
    link.symlink_to("../real")
    dangling.symlink_to("../new")
    for path in (link, dangling):
        assert rapt("tune", "merge", real, other, "-o", path).returncode == 0
        assert path.is_symlink()
    assert "stages=2" in real.read_text() == (tmp_path / "new").read_text()
    assert real.stat().st_mode & 0o777 == 0o660


def test_a_named_family_builds_those_common_variants_that_it_takes():
    flags = ("--kernels", "family=blackwell", "--only", "bf16-*-causal-packed-g1", "--list")
    run = rapt("compile", "--arch", "sm_100", *flags)
    assert run.returncode == 0 and "are left out" in run.stderr, run.stderr
    assert all(f"blackwell_{way}ward_bf16_d128v128" in run.stdout for way in ("for", "back"))
    run = rapt("compile", "--arch", "sm_100,sm_90", *flags)
    assert run.returncode == 2 and "pass on sm_90" in run.stderr, run.stderr
