# Included after each project() of the binding's build. The binding forces llama.cpp's common
# library on, with its HTTP client, and never loads it. A normal variable hides the forced one.
set(LLAMA_BUILD_COMMON OFF)
