# Compiles the CUDA back end as C++ against the headers in include/, so that it runs on a machine with no GPU.
set_source_files_properties(${cuda_sources} PROPERTIES
  LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-include;cuda_runtime.h;-fno-strict-aliasing;-Wno-unknown-pragmas;-Wno-psabi")
target_sources(_core PRIVATE ${cuda_sources}
  ${CMAKE_CURRENT_LIST_DIR}/blocks.cpp ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp ${CMAKE_CURRENT_LIST_DIR}/streams.cpp)
target_include_directories(_core PRIVATE ${CMAKE_CURRENT_LIST_DIR}/include)
target_compile_definitions(_core PRIVATE STEPKIT_ARCHITECTURES="75" STEPKIT_BUILT_FOR="the emulator")
