# The native programs and libraries that tests use. native_programs.py builds each when it is first wanted.
cmake_minimum_required(VERSION 3.24)
project(stepkit_test_programs LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_SHARED_LIBRARY_PREFIX "")
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc)
set(emulator ${CMAKE_CURRENT_SOURCE_DIR}/../emulator)

foreach(name huge_page_size redirecting_profiler refusing_mremap)
  add_library(${name} SHARED ${name}.c)
endforeach()

# It is alone in its folder, since that goes on LD_LIBRARY_PATH.
add_library(stub_driver SHARED stub_driver.c)
set_target_properties(stub_driver PROPERTIES OUTPUT_NAME libcuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY driver)

add_executable(supported_cards supported_cards.cpp)
target_include_directories(supported_cards PRIVATE ${csrc})

file(GLOB emulator_sources ${emulator}/*.cpp)
add_executable(emulator_rules emulator_rules.cpp ${csrc}/cuda/device.cpp ${emulator_sources})
target_include_directories(emulator_rules PRIVATE ${csrc} ${emulator}/include)

if(TORCH_HOME)
  add_library(counting_allocator SHARED counting_allocator.cpp)
  set_target_properties(counting_allocator PROPERTIES CXX_STANDARD 20)
  target_compile_definitions(counting_allocator PRIVATE _GLIBCXX_USE_CXX11_ABI=${TORCH_ABI})
  target_include_directories(counting_allocator PRIVATE ${TORCH_HOME}/include)
  target_link_libraries(counting_allocator PRIVATE ${TORCH_HOME}/lib/libc10.so)
endif()
