#!/bin/sh
# Plants one fault in a copy of the kernels, and requires the emulator to catch it.
# usage: planted.sh FAULT PROGRAM, under `emulate`
set -eu
case $1 in
barrier) # between loading a tile and reading it
    file=families/portable/device/config.h edit='/^    rapt_barrier();$/d' sign='^case.* fwd *FAIL'
    ;;
wait) # for the asynchronous copies
    file=families/portable/device/config.h edit='/^    rapt_copy_wait(0);$/d' sign='^case.* fwd *FAIL'
    ;;
over-read) # of one row, which only feeds scores that are masked
    file=families/portable/device/panel.h edit='s/row < (uint32_t)from->span.length/row <= (uint32_t)from->span.length/'
    sign='AddressSanitizer: use-after-poison'
    ;;
esac

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
sources=$(dirname "$0")/../../src
cp -R "$sources/gpu" "$sources/rules" "$work"
sed -i "$edit" "$work/gpu/$file"
if cmp -s "$sources/gpu/$file" "$work/gpu/$file"; then
    echo "$file no longer has the line to change" && exit 1
fi

check() {
    "$1" check --device cuda --kernels family=portable --name case --passes fwd --heads 1 --len 150
}
check "$2"
export RAPT_EMULATOR_SOURCES="$work"
if check "$2" >"$work/log" 2>&1; then
    echo "the fault went unnoticed" && exit 1
fi
grep "$sign" "$work/log" || { cat "$work/log" && exit 1; }
