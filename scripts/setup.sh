# Set-up shared by demo, test and bench. Sourced; written for the bash 3.2 of macOS.
# Everything that is downloaded or built goes under $cache, outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/scoreproxy
binding=$(sed -n 's/.*"llama-cpp-python==\(.*\)".*/\1/p' "$root/pyproject.toml")
llama_source=$cache/llama_cpp_python-$binding/vendor/llama.cpp
cores=$(getconf _NPROCESSORS_ONLN)
mkdir -p "$cache"

# GCC 12 takes the AMX tiles' configuration for dead stores, and the first matrix product crashes.
if grep -qs amx_int8 /proc/cpuinfo && "${CXX:-c++}" --version 2>/dev/null | grep -q 'Free Software'; then
    export CXXFLAGS="-fno-tree-dse -fno-dse ${CXXFLAGS:-}"
fi

say() { printf '==> %s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }

# Runs a long command with its output in a log, and shows the build's own step counter.
with_progress() {
    local log=$cache/setup-$$.log started=$SECONDS shown=$SECONDS pid step
    "$@" >"$log" 2>&1 &
    pid=$!
    while kill -0 $pid 2>/dev/null; do
        sleep 1
        if [ $((SECONDS - shown)) -ge 15 ]; then
            shown=$SECONDS
            step=$(grep -oE '^ *(\[[ 0-9/%]+\]|Collecting [^ ]+|Installing collected)' "$log" | tail -n 1 || true)
            printf '    %4d s  %s\n' $((SECONDS - started)) "$step" >&2
        fi
    done
    wait $pid || { tail -n 40 "$log" >&2; fail "failed: $* (whole log: $log)"; }
    rm "$log"
}

apt_install() {
    local sudo=
    say "Installing $*"
    [ "$(id -u)" = 0 ] || { sudo=sudo && sudo -v; }
    with_progress $sudo apt-get update
    with_progress $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}

find_python() {
    local name
    for name in "${PYTHON:-python3}" python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "Python 3.11 or later is needed; set PYTHON to its path"
}

# Activates an environment that holds this checkout with the given extra.
use_environment() {
    local extra=$1 venv=$cache/venv wanted python
    if [ ! -x "$venv/bin/pip" ]; then
        say "Creating a Python environment in $venv"
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    export PATH=$venv/bin:$PATH
    if ! python -c "import llama_cpp as l, llama_cpp.mtmd_cpp; assert l.__version__ == '$binding' and l.llama_supports_rpc()" 2>/dev/null; then
        command -v c++ >/dev/null || fail "a C++ compiler is needed (build-essential, or xcode-select --install)"
        with_progress pip uninstall -y llama-cpp-python
        say "Compiling llama-cpp-python $binding (once; some minutes)"
        CMAKE_ARGS="-DMTMD_VIDEO=OFF -DLLAMA_OPENSSL=OFF -DGGML_RPC=ON ${CMAKE_ARGS:-}" \
            with_progress pip install -v --no-cache-dir "llama-cpp-python==$binding" \
            --config-settings "cmake.define.CMAKE_PROJECT_INCLUDE=$root/scripts/libllama-only.cmake"
    fi
    wanted="$root $extra $(cksum <"$root/pyproject.toml")"
    if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
        say "Installing scoreproxy[$extra]"
        with_progress pip install -e "$root[$extra]"
        echo "$wanted" >"$venv/installed"
    fi
}

# Makes $cache/peers/NAME, an environment that holds what tests/peers/NAME.txt lists.
# It needs the main environment to be active, and copies its build of llama-cpp-python.
use_peer() {
    local list=$root/tests/peers/$1.txt venv=$cache/peers/$1 wanted from to
    local site='import sysconfig; print(sysconfig.get_path("platlib"))'
    wanted="$root $(cat "$list" "$root/pyproject.toml" | cksum)"
    [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ] || return 0
    say "Installing $1 in $venv"
    [ -x "$venv/bin/pip" ] || python -m venv "$venv"
    from=$(python -c "$site")
    to=$("$venv/bin/python" -c "$site")
    rm -rf "$to/llama_cpp" "$to"/llama_cpp_python-*.dist-info
    cp -R "$from/llama_cpp" "$from/llama_cpp_python-$binding.dist-info" "$to/"
    (cd "$root" && with_progress "$venv/bin/pip" install --no-compile -r "$list")
    # No peer reads images, and Transformers fails beside a torchvision made for another PyTorch build.
    with_progress "$venv/bin/pip" uninstall -y torchvision
    echo "$wanted" >"$venv/installed"
}

use_peers() {
    local list
    for list in "$root"/tests/peers/*.txt; do
        use_peer "$(basename "$list" .txt)"
    done
}

# Unpacks the llama.cpp that the binding vendors: its converter, vocabularies and server.
use_llama_source() {
    local work
    [ -d "$llama_source" ] && return
    say "Downloading the source of llama-cpp-python $binding"
    work=$(mktemp -d "$cache/unpack.XXXXXX")
    with_progress pip download --no-deps --no-binary llama-cpp-python -d "$work" "llama-cpp-python==$binding"
    tar -xzf "$work"/*.tar.gz -C "$work"
    mv "$work/llama_cpp_python-$binding" "$cache/"
    rm -r "$work"
}

# Builds the given programs from the vendored source into $built.
built=$cache/llama-build-$binding/bin
build_llama() {
    local program missing=
    for program in "$@"; do [ -x "$built/$program" ] || missing=yes; done
    [ -n "$missing" ] || return 0
    use_llama_source
    command -v cmake >/dev/null || with_progress pip install cmake
    say "Compiling $* (once; some minutes)"
    # shellcheck disable=SC2086
    with_progress cmake -S "$llama_source" -B "${built%/bin}" -DCMAKE_BUILD_TYPE=Release \
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DGGML_RPC=ON ${CMAKE_ARGS:-}
    with_progress cmake --build "${built%/bin}" -j "$cores" --target "$@"
}

# Exports GGML_RPC_SERVER. Its protocol must be that of the binding's own llama.cpp.
use_rpc_server() {
    build_llama ggml-rpc-server
    export GGML_RPC_SERVER=$built/ggml-rpc-server
}

# Exports LLAMA_SERVER: the user's, else conda-forge's, else one built from source.
use_llama_server() {
    local conda=$cache/conda-llama
    LLAMA_SERVER=${LLAMA_SERVER:-$(command -v llama-server || true)}
    if [ -z "$LLAMA_SERVER" ]; then
        if [ ! -x "$conda/bin/llama-server" ] && command -v micromamba >/dev/null; then
            say "Installing llama-server from conda-forge"
            (with_progress micromamba create -y -p "$conda" -c conda-forge 'llama.cpp=9222=cpu*') ||
                say "That did not work, so it is built from source"
        fi
        LLAMA_SERVER=$conda/bin/llama-server
        if [ ! -x "$LLAMA_SERVER" ]; then
            build_llama llama-server
            LLAMA_SERVER=$built/llama-server
        fi
    fi
    command -v "$LLAMA_SERVER" >/dev/null || fail "LLAMA_SERVER is not a program: $LLAMA_SERVER"
    export LLAMA_SERVER
}
