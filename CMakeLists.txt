cmake_minimum_required(VERSION 3.24)
project(stepkit LANGUAGES CXX)

set(STEPKIT_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON or OFF")
set(STEPKIT_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined")
option(STEPKIT_WERROR "Treat compiler warnings as errors" OFF)
set(STEPKIT_EMULATE_CUDA OFF CACHE STRING "For tests: run the CUDA back end on the CPU (ON or FOR_SIMULATION)")
option(STEPKIT_ENGINE_STRESS "For tests: build the engine's and the allocator's stress tests instead of the Python module" OFF)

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
  # Instrumented code takes three times as long to compile at -O3.
  list(APPEND cxx_flags -O1 -fsanitize=${STEPKIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${STEPKIT_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

# The library: all that knows nothing of Python. Most of a build's time goes to reading headers, so the files
# of a target are compiled several at a time, unless CMAKE_UNITY_BUILD is given as OFF.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile sources in groups")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  csrc/core/*.cpp csrc/cpu/*.cpp csrc/memory/*.cpp csrc/ops/*.cpp csrc/budget/*.cpp csrc/timing/*.cpp)
list(FILTER sources EXCLUDE REGEX "loops.cpp$")
if(STEPKIT_ENGINE_STRESS)
  list(FILTER sources EXCLUDE REGEX "csrc/(cpu/(early_reduction|kernels|machine|strided)|ops/)")  # it runs no kernel
endif()
add_library(native STATIC ${sources})
find_package(Threads REQUIRED)
target_link_libraries(native PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp csrc/cuda/*.cu)
set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(FILTER cuda_sources EXCLUDE REGEX "/(absent|driver).cpp$")
if(STEPKIT_EMULATE_CUDA)
  include(tests/support/emulator/emulator.cmake)
else()
  include(cmake/cuda.cmake)
endif()

if(STEPKIT_ENGINE_STRESS)
  add_executable(engine_stress tests/budget/engine_stress.cpp)
  target_link_libraries(engine_stress PRIVATE native)
  add_executable(allocator_stress tests/memory/allocator_stress.cpp)
  target_link_libraries(allocator_stress PRIVATE native)
  target_compile_options(native PUBLIC -g -D_GLIBCXX_ASSERTIONS)
  return()
endif()

function(add_instruction_set name)
  add_library(loops_${name} OBJECT csrc/cpu/loops.cpp csrc/cpu/exchange_loops.cpp csrc/cpu/adamw_loops.cpp)
  target_compile_definitions(loops_${name} PRIVATE
    STEPKIT_ISA_NAME="${name}" STEPKIT_ISA_LOOPS=${name}_loops STEPKIT_ISA_EXCHANGE=${name}_exchange
    STEPKIT_ISA_ADAMW=${name}_adamw)
  # ISO mode switches fused multiply-add off.
  target_compile_options(loops_${name} PRIVATE -ffp-contract=fast ${ARGN})
  set_target_properties(loops_${name} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(native PRIVATE loops_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12's own AVX-512 header trips these two warnings.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
endif()

# The module: the bindings, and the hooks into PyTorch.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB bindings CONFIGURE_DEPENDS csrc/*.cpp csrc/python/*.cpp csrc/torch/*.cpp)
# NO_EXTRAS: link-time optimisation could move code between instruction sets.
pybind11_add_module(_core NO_EXTRAS ${bindings})
target_link_libraries(_core PRIVATE native)
set_target_properties(_core PROPERTIES UNITY_BUILD_BATCH_SIZE 8)
target_compile_options(_core PRIVATE ${count_blocks})  # which only the emulator sets
install(TARGETS _core DESTINATION stepkit)
if(STEPKIT_SANITIZE)
  # Optimising pybind11's instrumented templates takes longer than all the tests would gain.
  target_compile_options(_core PRIVATE -O0)
endif()
