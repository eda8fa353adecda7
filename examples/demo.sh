#!/usr/bin/env bash
# Splits a ResNet-18 that overflows one capped device, runs the result, and compares it with the original.
# Run it as ./dev demo.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

make_resnet resnet18.pt
input=(--input 1x3x224x224)
if show cleave plan resnet18.pt "${input[@]}" --device sim:0=32MiB 2>&1; then
  echo "the model was expected to overflow one device" >&2
  exit 1
fi
show cleave split resnet18.pt "${input[@]}" --device sim:0=32MiB --device sim:1=32MiB -o split.pt
show cleave run split.pt "${input[@]}"
show cleave verify resnet18.pt split.pt "${input[@]}"
