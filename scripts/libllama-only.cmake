# Included after each project() of the binding's build. The binding forces llama.cpp's common
# library on, with its HTTP client, and never loads it. A normal variable hides the forced one.
set(LLAMA_BUILD_COMMON OFF)

# Tables, loading, and what scoring never calls are slow to optimise, and gain nothing by it.
function(optimise_cold_code_less)
    set(cold chat grammar model model-loader model-saver quant sampler)
    list(TRANSFORM cold REPLACE ".+" "src/llama-\\0.cpp")
    set_source_files_properties(${cold} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1)
    set_source_files_properties(
        src/unicode-data.cpp TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O0)
endfunction()
if(PROJECT_NAME STREQUAL "llama.cpp")
    cmake_language(DEFER CALL optimise_cold_code_less)
endif()

# libmtmd mostly describes graphs, which ggml computes. Only two files work on pixels.
function(optimise_mtmd_less)
    if(TARGET mtmd)
        target_compile_options(mtmd PRIVATE -O0)
        set(folder vendor/llama.cpp/tools/mtmd)
        set_source_files_properties(${folder}/mtmd-helper.cpp ${folder}/mtmd-image.cpp
            TARGET_DIRECTORY mtmd PROPERTIES COMPILE_OPTIONS -O1)
    endif()
endfunction()
if(PROJECT_NAME STREQUAL "llama_cpp")
    cmake_language(DEFER CALL optimise_mtmd_less)
endif()
