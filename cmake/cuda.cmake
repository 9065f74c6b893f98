# Adds the CUDA back end to the library, or its stand-in.

string(TOUPPER "${STEPKIT_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "STEPKIT_CUDA is '${STEPKIT_CUDA}'; expected AUTO, ON or OFF")
endif()

set(obstacle "")
if(wanted STREQUAL "OFF")
  set(obstacle "STEPKIT_CUDA is OFF")
else()
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
    PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    set(obstacle "nvcc was not found")
  else()
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
    # Kernel arguments above 4 KB need 12.1.
    if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.1)
      set(obstacle "${CMAKE_CUDA_COMPILER} is not nvcc 12.1 or later")
    endif()
  endif()
endif()

if(obstacle)
  if(wanted STREQUAL "ON")
    message(FATAL_ERROR "STEPKIT_CUDA is ON, but ${obstacle}")
  endif()
  message(STATUS "stepkit: building without CUDA, because ${obstacle}")
  target_sources(native PRIVATE csrc/cuda/absent.cpp)
  return()
endif()

# By default, build for the cards in this machine. With none, the oldest supported architecture's PTX serves all.
if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  foreach(card IN LISTS cards)
    if(card LESS 70 OR NOT known MATCHES "sm_${card}\n")
      set(card 75)
    endif()
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${card})
  endforeach()
  if(NOT cards)
    set(CMAKE_CUDA_ARCHITECTURES 75)
  endif()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
endif()
enable_language(CUDA)
# CMake has a list for each of "native", "all" and "all-major".
string(MAKE_C_IDENTIFIER "CMAKE_CUDA_ARCHITECTURES_${CMAKE_CUDA_ARCHITECTURES}" named_list)
string(TOUPPER "${named_list}" named_list)
if(DEFINED ${named_list})
  set(CMAKE_CUDA_ARCHITECTURES ${${named_list}})
endif()
string(REPLACE ";" ", " architectures "${CMAKE_CUDA_ARCHITECTURES}")
message(STATUS "stepkit: building CUDA for ${architectures}")

target_sources(native PRIVATE ${cuda_sources} csrc/cuda/driver.cpp)
set_source_files_properties(csrc/cuda/inventory.cpp PROPERTIES COMPILE_DEFINITIONS
  "STEPKIT_ARCHITECTURES=\"${architectures}\";STEPKIT_BUILT_FOR=\"architecture ${architectures}\"")
# nvcc would fuse other products in the code for aligned arrays than in that for the rest, so that a weight's
# last bits would depend on its address.
set_source_files_properties(csrc/cuda/adamw.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
target_include_directories(native SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(native PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static)
set(nvcc_flags -Xcompiler=-Wall,-Wextra)
if(STEPKIT_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
# The static runtime stays private, so it cannot clash with a framework's copy.
target_link_options(native INTERFACE LINKER:--exclude-libs,ALL)
target_link_libraries(native PRIVATE ${CMAKE_DL_LIBS})
