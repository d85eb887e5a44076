# Set-up that the scripts share. Source it from the repository's root.

VENV=${DELTAKERN_VENV:-$PWD/.venv}
JOBS=${DELTAKERN_JOBS:-$(getconf _NPROCESSORS_ONLN)}
export CMAKE_BUILD_PARALLEL_LEVEL=$JOBS PIP_DISABLE_PIP_VERSION_CHECK=1

if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi

step() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Takes pairs of PROGRAM_OR_FILE=DEBIAN_PACKAGE, and installs the packages of those that are missing.
need() {
  local pair missing=() sudo=()
  for pair in "$@"; do
    [[ ${pair%=*} == /* && -e ${pair%=*} ]] || command -v "${pair%=*}" >/dev/null ||
      missing+=("${pair#*=}")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  if ! command -v apt-get >/dev/null || ! command -v "${sudo[0]:-true}" >/dev/null; then
    echo "Please install these Debian packages, or their equivalents: ${missing[*]}" >&2
    return 1
  fi
  step "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_test_packages() {
  need "${GTEST_ROOT:-/usr}/include/gtest/gtest.h=libgtest-dev"
  if command -v apt-get >/dev/null; then
    need /usr/share/vulkan/implicit_layer.d/VkLayer_MESA_device_select.json=mesa-vulkan-drivers
  fi
}

# Makes the virtual environment if it is missing, and puts it first on the PATH.
use_venv() {
  if [[ ! -x $VENV/bin/pip ]]; then
    need python3=python3
    python3 -c 'import ensurepip' 2>/dev/null || need /nonexistent=python3-venv
    python3 -m venv "$VENV"
  fi
  PATH=$VENV/bin:$PATH
}

# Builds the package in build/native and installs it with the extra $1. The other arguments go to
# pip. CUDA kernels are built only for the cards of this machine, if it has any from sm_80 on.
install_package() {
  local extra=$1 cuda=OFF requirements
  shift
  need "${CXX:-g++}=g++"
  use_venv
  need "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h=python3-dev"
  if nvidia-smi --query-gpu=compute_cap --format=csv 2>/dev/null |
    grep -E '^([89]|[1-9][0-9])\.' >/dev/null; then cuda=AUTO; fi
  # In an isolated build their paths would change each time, and everything would compile again.
  # A later jaxlib builds the same handler, and the environment's own must stay as it is.
  mapfile -t requirements < <(sed -n '/^requires = \[/,/^\]/s/^  "\(.*\)",$/\1/p' pyproject.toml |
    sed 's/^jaxlib==/jaxlib>=/')
  pip install --quiet "${requirements[@]}" 'cmake>=3.25' ninja 'pip>=23.1'
  pip install --no-compile --no-build-isolation ".[$extra]" \
    --config-settings=build-dir=build/native --config-settings=cmake.define.DELTAKERN_CUDA=$cuda "$@"
}

# Runs a GoogleTest command in shards, one at a time on each core, and prints their failures and
# totals. All kernels of a test go to one shard, where they share the reference's results. On
# lavapipe most of the time goes to building pipelines, so each op's WebGPU tests are one shard.
run_sharded() {
  local status=0 logs
  logs=$(mktemp -d)
  "$@" --gtest_list_tests >"$logs/list"
  awk -v shards=$((4 * JOBS)) -v prefix="$logs/filter" -v adapter="${DELTAKERN_WEBGPU_ADAPTER:-}" '
    /^[^ ]+\.( |$)/ { suite = $1 }
    /^  / {
      split($1, parts, "/")
      if (suite parts[1] != test) ++count
      test = suite parts[1]
      shard = "2_" count % shards
      if (adapter == "llvmpipe" && sub(/(_backward)?_webgpu.*/, "", parts[2])) shard = "1_" parts[2]
      printf "%s%s", (seen[shard]++ ? ":" : "--gtest_filter="), suite $1 >(prefix shard)
    }
    END { if (!count) { print "No test matches"; exit 1 } }' "$logs/list"
  printf '%s\n' "$logs"/filter* | xargs -P "$JOBS" -I SHARD \
    bash -c '"$@" --gtest_flagfile="$0" --gtest_brief=1 >"$0.log" 2>&1 || exit 1' SHARD "$@" ||
    status=1
  # Each reason for a skip is printed once.
  awk '/: Skipped$/ { getline; if (!seen[$0]++) print "Skipped: " $0; next } 1' "$logs"/*.log
  rm -r "$logs"
  return $status
}
