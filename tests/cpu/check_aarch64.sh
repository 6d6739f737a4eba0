#!/bin/sh
# check_aarch64.sh SOURCE BUILD
# Builds for AArch64, and runs the CPU's tests there under qemu.
set -eu
for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    command -v $tool >/dev/null || { echo "skipped: $tool is not installed"; exit 77; }
done
cmake -S "$1" -B "$2" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
    -DCMAKE_C_FLAGS_RELEASE=-O1 -DRAPT_WERROR=ON -DRAPT_TESTS=ON >/dev/null
cmake --build "$2" --target rapt_cli rapt_cpu_tests rapt_cpu_mixes >/dev/null
QEMU_LD_PREFIX=/usr/aarch64-linux-gnu ctest --test-dir "$2" --output-on-failure -R '^cpu_'
