# What .ci/run and .ci/slow share. Both need Debian or Ubuntu, Rust from rustup with rustfmt and clippy, and
# Python 3.11; they install the rest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Nothing is edited or debugged between builds here, so incremental state and debug information would only cost time.
export CARGO_INCREMENTAL=0
export CARGO_PROFILE_DEV_DEBUG=false
export QAT_DEVICE=cpu

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Without it, Mesa prints an error in every process.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$scratch}

step() {
  printf '\n== %s (at %d s)\n' "$*" "$SECONDS"
}

# Installs Debian packages, unless all are there.
install_packages() {
  if ! dpkg -s "$@" >/dev/null 2>&1; then
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
  fi
}

# Creates a Python environment in the folder $1, and installs the requirements file $2 there.
install_python() {
  [ -x "$1/bin/pip" ] || python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$2"
}

# Builds our wheel, and installs it in the Python environment $1. Without optimizations it shares most of its build
# with the tests.
install_wheel() {
  .venv/bin/maturin build --quiet --profile dev --strip --out "$scratch/wheel"
  "$1/bin/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps "$scratch"/wheel/*.whl
}

# Runs pytest on every core. Tests that share costly work are grouped on one.
pytest_in_parallel() {
  .venv/bin/pytest --quiet --numprocesses "$(nproc)" --dist loadgroup "$@"
}

step "Open MPI, libclang for its bindings, a software Vulkan driver, and the Python peers"
install_packages libopenmpi-dev openmpi-bin libclang-dev mesa-vulkan-drivers libvulkan1
install_python .venv tests/python/requirements.txt
