# Sourced by the other scripts. Builds one environment per stack under .venvs/, all sharing one copy of torch.
# shellcheck shell=bash
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

unset PYTHONDONTWRITEBYTECODE # without bytecode, each start of a framework takes four times as long
STACKS=(llamafactory swift old oldest newest)
SIDE_PACKAGES=(deepspeed accelerate-1.7 s3 smolvlm jieba rouge-chinese transformers-5.8 docs)
VENVS=$PWD/.venvs
UV=$VENVS/torch/bin/uv
PYTHON=${PYTHON:-$(command -v python3.11 || command -v python3)}

install_torch() {
  cmp -s requirements/torch.txt "$VENVS/torch/installed.txt" && return
  if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; then
    echo "The pinned environments need Python 3.11. Set PYTHON to one." >&2
    exit 1
  fi
  echo "Installing torch (several GB, once)"
  "$PYTHON" -m venv "$VENVS/torch"
  "$VENVS/torch/bin/pip" install --quiet --no-compile --disable-pip-version-check uv -r requirements/torch.txt
  cp requirements/torch.txt "$VENVS/torch/installed.txt"
}

# Each has a folder that only the tests which ask for it see: the frameworks import DeepSpeed wherever they find it.
install_side_packages() {
  local name folder
  for name in "${SIDE_PACKAGES[@]}"; do
    folder=$VENVS/side/$name
    cmp -s "requirements/side/$name.txt" "$folder/installed.txt" && continue
    echo "Installing $name"
    rm -rf "$folder"
    DS_ACCELERATOR=cpu "$UV" pip install --quiet --python "$VENVS/torch" --no-deps --target "$folder" \
      -r "requirements/side/$name.txt"
    cp "requirements/side/$name.txt" "$folder/installed.txt"
  done
}

install_stack() {
  local venv=$VENVS/$1 site=lib/python3.11/site-packages wanted
  install_torch
  install_side_packages
  wanted=$({
    realpath -m "$venv"
    cat "requirements/$1.txt" pyproject.toml trainfeed_hook.pth scripts/stacks.sh
    grep -h '^__version__' trainfeed/*.py
  } | sha256sum)
  [ -f "$venv/installed.txt" ] && [ "$(cat "$venv/installed.txt")" = "$wanted" ] && return
  rm -f "$venv/installed.txt"
  echo "Installing the $1 stack"
  [ -x "$venv/bin/python" ] || "$PYTHON" -m venv --without-pip "$venv"
  "$UV" pip install --quiet --python "$venv" --no-deps -r "requirements/$1.txt"
  "$UV" pip install --quiet --python "$venv" --no-deps --no-build-isolation --reinstall --editable .
  echo "$VENVS/torch/$site" > "$venv/$site/zz_shared_torch.pth"
  # LLaMA-Factory looks for torchrun on PATH, and it must start this stack's Python.
  printf '#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n' > "$venv/bin/torchrun"
  chmod +x "$venv/bin/torchrun"
  echo "$wanted" > "$venv/installed.txt"
}

# mkdocstrings reads the source without importing it, so this needs no stack.
run_mkdocs() {
  PYTHONPATH=$VENVS/side/docs NO_MKDOCS_2_WARNING=1 "$VENVS/torch/bin/python" -m mkdocs "$@"
}

install_ffmpeg() {
  command -v ffmpeg > /dev/null && return
  if ! command -v apt-get > /dev/null; then
    echo "Install FFmpeg 5.1 or later, with its shared libraries, and run this again." >&2
    exit 1
  fi
  echo "Installing FFmpeg"
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ffmpeg > /dev/null
}
