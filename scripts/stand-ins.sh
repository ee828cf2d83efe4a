# Real stand-ins for machines that we lack: a Vulkan GPU, a build with BLAS as on a Mac, and Windows.
# Sourced after setup.sh. They need Debian or Ubuntu on x86-64, and micromamba.

binding_folder() { python -c 'import llama_cpp; print(llama_cpp.__path__[0])'; }

# Builds the backend that $cache/NAME/build is configured for, and adds it to a copy of the binding's.
install_backend() {
    local home=$cache/$1
    with_progress cmake --build "$home/build" -j "$cores" --target ggml
    rm -rf "$home/lib"
    cp -R "$(binding_folder)/lib" "$home/lib"
    cp "$home"/build/bin/libggml.so* "$home"/build/bin/libggml-"$1".so* "$home/lib/"
    echo "$binding" >"$home/built"
}

# Builds ggml for Vulkan into $cache/vulkan/lib.
use_vulkan() {
    local home=$cache/vulkan
    [ "$(cat "$home/built" 2>/dev/null)" != "$binding" ] || return 0
    say "Installing Mesa's software driver for Vulkan"
    [ -x "$home/mesa/bin/glslc" ] || with_progress micromamba create -y -p "$home/mesa" -c conda-forge \
        mesa-lavapipe=26.2.3 shaderc libvulkan-headers libvulkan-loader spirv-headers
    command -v cmake >/dev/null || with_progress pip install cmake
    # conda-forge's glslc accepts some shader extensions and then fails on them. This wrapper
    # denies every optional one, which also shortens the build.
    cat >"$home/glslc" <<SCRIPT
#!/bin/sh
for last; do :; done
case \$last in
*/feature-tests/*) sed -n 's/^#extension/extension not supported:/p' "\$last" >&2 ;;
*) exec "$home/mesa/bin/glslc" "\$@" ;;
esac
SCRIPT
    chmod +x "$home/glslc"
    say "Compiling ggml's Vulkan backend (once; many minutes)"
    # The shaders are optimised as usual. The host code only submits them, so it need not be.
    with_progress cmake -S "$llama_source" -B "$home/build" -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DGGML_VULKAN=ON -DGGML_RPC=ON -DLLAMA_BUILD_COMMON=OFF \
        -DCMAKE_PREFIX_PATH="$home/mesa" -DVulkan_GLSLC_EXECUTABLE="$home/glslc" -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON
    install_backend vulkan
}

# Builds ggml with OpenBLAS into $cache/blas/lib.
use_blas() {
    local home=$cache/blas
    pkg-config --exists openblas 2>/dev/null || apt_install pkg-config libopenblas-openmp-dev
    [ "$(cat "$home/built" 2>/dev/null)" != "$binding" ] || return 0
    command -v cmake >/dev/null || with_progress pip install cmake
    say "Compiling ggml's BLAS backend (once; some minutes)"
    with_progress cmake -S "$llama_source" -B "$home/build" -DCMAKE_BUILD_TYPE=Release -DGGML_BLAS=ON \
        -DGGML_BLAS_VENDOR=OpenBLAS -DGGML_RPC=ON -DLLAMA_BUILD_COMMON=OFF -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON
    install_backend blas
}

# Makes $cache/windows: wine, a Windows Python with the server engine's packages, and in `binding`
# llama-cpp-python with libraries that MinGW has built.
use_windows() {
    local home=$cache/windows compiler=x86_64-w64-mingw32 wanted
    wanted="$binding $(cksum <"$root/deploy/server-engine.txt")"
    command -v wine >/dev/null || apt_install wine wine64
    [ "$(cat "$home/built" 2>/dev/null)" != "$wanted" ] || return 0
    command -v $compiler-g++-posix >/dev/null || apt_install g++-mingw-w64-x86-64-posix
    say "Installing Python for Windows"
    [ -f "$home/python/python.exe" ] ||
        with_progress micromamba create -y -p "$home/python" --platform win-64 -c conda-forge python=3.11
    # pip takes environment markers from the running system, so colorama is named for tqdm.
    with_progress pip install --upgrade --target "$home/python/Lib/site-packages" --platform win_amd64 \
        --python-version 3.11 --only-binary=:all: -r "$root/deploy/server-engine.txt" 'numpy<2' colorama diskcache
    # Extensions that are written in Rust call this function of Windows 10, which wine 8 lacks.
    $compiler-gcc-posix -shared -x c - -o "$home/python/bcryptprimitives.dll" <<'SOURCE'
#include <windows.h>
#include <ntsecapi.h>
BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, size); }
SOURCE
    command -v cmake >/dev/null || with_progress pip install cmake
    say "Compiling libllama for Windows (once; some minutes)"
    # ggml's C code is built as for Windows 7, since MinGW's headers lack a later call that it uses.
    with_progress cmake -S "$llama_source" -B "$home/build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Windows \
        -DCMAKE_SYSTEM_PROCESSOR=x86_64 -DCMAKE_C_COMPILER=$compiler-gcc-posix -DCMAKE_CXX_COMPILER=$compiler-g++-posix \
        -DBUILD_SHARED_LIBS=ON -DGGML_OPENMP=OFF -DLLAMA_BUILD_COMMON=OFF -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' \
        -DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601 -DCMAKE_PROJECT_INCLUDE="$root/scripts/libllama-only.cmake"
    with_progress cmake --build "$home/build" -j "$cores" --target llama
    rm -rf "$home/binding"
    mkdir -p "$home/binding"
    cp -R "$(binding_folder)" "$(binding_folder)_python-$binding.dist-info" "$home/binding/"
    rm "$home"/binding/llama_cpp/lib/*
    cp "$home"/build/bin/*.dll "$home/binding/llama_cpp/lib/"
    for library in libstdc++-6 libgcc_s_seh-1 libwinpthread-1; do
        cp "$($compiler-g++-posix -print-file-name=$library.dll)" "$home/binding/llama_cpp/lib/"
    done
    echo "$wanted" >"$home/built"
}
