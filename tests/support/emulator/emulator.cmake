# Compiles the CUDA back end as C++ against the headers in include/, so that it runs on a machine with no GPU.
set_source_files_properties(${cuda_sources} PROPERTIES
  LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-include;cuda_runtime.h;-fno-strict-aliasing;-Wno-unknown-pragmas;-Wno-psabi")
file(GLOB emulator_sources ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
set_source_files_properties(${emulator_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# For work.cpp. The kernels and the emulator itself are left out, which saves time. A simulation times the host's
# code, so that must not be slowed.
if(NOT STEPKIT_EMULATE_CUDA STREQUAL "FOR_SIMULATION")
  set(count_blocks -fsanitize-coverage=trace-pc)
  target_compile_options(native PRIVATE ${count_blocks})
  set_property(SOURCE ${cuda_sources} ${emulator_sources} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize-coverage=trace-pc)
endif()
# For clock.cpp.
target_link_options(native PUBLIC LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv)
target_sources(native PRIVATE ${cuda_sources} ${emulator_sources})
target_include_directories(native PRIVATE ${CMAKE_CURRENT_LIST_DIR}/include)
target_compile_definitions(native PRIVATE STEPKIT_ARCHITECTURES="75" STEPKIT_BUILT_FOR="the emulator")
