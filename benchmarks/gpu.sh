#!/usr/bin/env bash
# The GPU tests, then the GPU benchmark. Downloads nothing, once TRL 1.12 is in benchmarks/.peer.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
failed=0
timeout 90 python -m pytest -q tests/fast/test_devices.py -k cuda || failed=$?
timeout 500 python benchmarks/run.py gpu --rounds 1
exit "$failed"
