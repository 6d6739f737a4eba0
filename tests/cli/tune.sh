#!/bin/sh
# `rapt tune` on the made-up card: it finds the best settings, passes over failures, and resumes.
set -eux
rapt=$1
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
cat > cases <<CASES
name   heads  heads_kv  len_q  len_k  dim  passes
wide   32     8         1      8192   128  fwd
twin   32     8         1      8000   128  fwd
plain  32     8         1      8192   64   fwd
CASES

# `plain` settles at the first step, and is saved before the run is cut off.
STOP_AFTER=4 "$rapt" tune cases -o tuning > log && exit 1
grep -E '\s64\s+64\s.*tuned=0' tuning
test "$(grep -c sm_80 tuning)" = 1

# Candidates fail, which the exit status reports, and the best of the rest is recorded.
"$rapt" tune cases -o tuning > log && exit 1
grep 'plain fwd: skipped: the file already has' log
grep 'twin fwd: skipped: an earlier case' log
grep 'FAILED  made to fail' log
grep 'wide fwd: 0.4000 ms with family=decode.*2.50 times as fast' log
grep -E '\s128\s+128\s.*family=decode' tuning | grep 'stages=4' | grep 'tile_k=32'
RAPT_TUNING=tuning "$rapt" compile --arch sm_80 cases --only wide --list --verbose |
    grep -e -DSTAGES=4 | grep -e -DTILE_K=32

# A fixed setting is in every candidate, so none fails.
"$rapt" tune cases --only wide --kernels stages=2 -o fixed
grep 'stages=2' fixed | grep 'tile_k=32'

cp cases before
"$rapt" tune cases -o cases && exit 1
cmp cases before

# `rapt tune blackwell` writes nothing if a check or a timed case is wrong.
for wrong in d128 four-stages d64-causal-512; do
    B200=$wrong "$rapt" tune blackwell -o b200 > log 2>&1 && exit 1
    grep 'nothing was written' log
    test ! -e b200
done

# Its entries turn the kernels on where they won, for larger problems too, and nowhere else.
B200=none "$rapt" tune blackwell -o b200
chosen() {
    RAPT_TUNING=b200 "$rapt" compile --arch sm_100 --list --dim 128 --causal "$@" > log
    grep -c 'blackwell_.*ward' log
}
test "$(chosen --heads 32 --len 8k --passes fwd)" = 1
test "$(chosen --heads 32 --len 8k --passes bwd)" = 0
test "$(chosen --heads 32 --len 200 --passes fwd)" = 0
test "$(chosen --heads 32 --len 8k --passes fwd --dtype fp32)" = 0

# A larger case that loses takes its own class out again.
B200=none "$rapt" tune blackwell -o b200 --heads 64 --len 8k --dim 128 --causal
test "$(chosen --heads 64 --len 8k --passes fwd)" = 0
test "$(chosen --heads 32 --len 8k --passes fwd)" = 1

B200=none "$rapt" tune blackwell -o cases && exit 1
cmp cases before
