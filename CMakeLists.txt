cmake_minimum_required(VERSION 3.24)
project(stepkit LANGUAGES CXX)

set(STEPKIT_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON or OFF")
set(STEPKIT_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined")
option(STEPKIT_WERROR "Treat compiler warnings as errors" OFF)
option(STEPKIT_EMULATE_CUDA "For tests: run the CUDA back end on the CPU" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(csrc)

set(cxx_flags -Wall -Wextra -Wshadow -Wconversion)
if(STEPKIT_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(STEPKIT_SANITIZE)
  list(APPEND cxx_flags -fsanitize=${STEPKIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${STEPKIT_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# NO_EXTRAS: link-time optimisation could move code between instruction sets.
pybind11_add_module(_core NO_EXTRAS
  csrc/core/batch.cpp
  csrc/core/overlap.cpp
  csrc/cpu/early_reduction.cpp
  csrc/cpu/heap.cpp
  csrc/cpu/kernels.cpp
  csrc/cpu/machine.cpp
  csrc/cpu/mapped_file.cpp
  csrc/cpu/parallel.cpp
  csrc/cpu/spill_file.cpp
  csrc/cpu/strided.cpp
  csrc/dispatch/dispatch.cpp
  csrc/timing/clock.cpp
  csrc/timing/layers.cpp
  csrc/timing/phases.cpp
  csrc/timing/recorder.cpp
  csrc/timing/scopes.cpp
  csrc/timing/timer.cpp
  csrc/swap/simulator.cpp
  csrc/swap/trace.cpp
  csrc/swap/planner/bound.cpp
  csrc/swap/planner/planner.cpp
  csrc/swap/planner/postpone.cpp
  csrc/swap/planner/problem.cpp
  csrc/swap/planner/schedule.cpp
  csrc/swap/planner/selection.cpp
  csrc/swap/engine/advice.cpp
  csrc/swap/engine/engine.cpp
  csrc/swap/engine/homes.cpp
  csrc/swap/engine/host_memory.cpp
  csrc/swap/engine/moves.cpp
  csrc/swap/engine/pinned_tier.cpp
  csrc/swap/engine/playbook.cpp
  csrc/swap/engine/recording.cpp
  csrc/swap/engine/state.cpp
  csrc/swap/engine/store.cpp
  csrc/swap/engine/threaded_tier.cpp
  csrc/python/backward_hooks.cpp
  csrc/python/call.cpp
  csrc/python/collectives.cpp
  csrc/python/devices.cpp
  csrc/python/exchange_row.cpp
  csrc/python/frameworks.cpp
  csrc/python/importer.cpp
  csrc/python/layer_hooks.cpp
  csrc/python/module.cpp
  csrc/python/norms.cpp
  csrc/python/packing.cpp
  csrc/python/parameters.cpp
  csrc/python/planning.cpp
  csrc/python/profiler.cpp
  csrc/python/signals.cpp
  csrc/python/swapping.cpp
  csrc/python/timing.cpp
  csrc/python/updates.cpp)
install(TARGETS _core DESTINATION stepkit)
if(STEPKIT_SANITIZE)
  # Optimising pybind11's instrumented templates takes longer than all the tests would gain.
  file(GLOB bindings csrc/python/*.cpp)
  set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -O0)
endif()

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(_core PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

function(add_instruction_set name)
  add_library(loops_${name} OBJECT csrc/cpu/loops.cpp csrc/cpu/exchange_loops.cpp)
  target_compile_definitions(loops_${name} PRIVATE
    STEPKIT_ISA_NAME="${name}" STEPKIT_ISA_LOOPS=${name}_loops STEPKIT_ISA_EXCHANGE=${name}_exchange)
  # ISO mode switches fused multiply-add off.
  target_compile_options(loops_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_core PRIVATE loops_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12's own AVX-512 header trips these two warnings.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
endif()

set(cuda_sources
  ${PROJECT_SOURCE_DIR}/csrc/cuda/census.cpp
  ${PROJECT_SOURCE_DIR}/csrc/cuda/conditioning.cu
  ${PROJECT_SOURCE_DIR}/csrc/cuda/device.cpp
  ${PROJECT_SOURCE_DIR}/csrc/cuda/event.cpp
  ${PROJECT_SOURCE_DIR}/csrc/cuda/exchange.cu
  ${PROJECT_SOURCE_DIR}/csrc/cuda/reduce.cu
  ${PROJECT_SOURCE_DIR}/csrc/cuda/transfer.cpp
  ${PROJECT_SOURCE_DIR}/csrc/cuda/transform.cu)
if(STEPKIT_EMULATE_CUDA)
  include(tests/emulator/emulator.cmake)
else()
  include(cmake/cuda.cmake)
endif()
