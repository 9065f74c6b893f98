cmake_minimum_required(VERSION 3.24)
project(stress LANGUAGES CXX)

set(csrc ${PROJECT_SOURCE_DIR}/../../csrc)
file(GLOB_RECURSE swap_sources CONFIGURE_DEPENDS ${csrc}/swap/*.cpp)
add_executable(stress stress.cpp ${swap_sources}
  ${csrc}/cpu/heap.cpp ${csrc}/cpu/mapped_file.cpp ${csrc}/cpu/spill_file.cpp ${csrc}/cuda/absent.cpp)
target_include_directories(stress PRIVATE ${csrc})
target_compile_features(stress PRIVATE cxx_std_17)
target_compile_definitions(stress PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(stress PRIVATE -O2 -g -Wall -Wextra -Wshadow -Wconversion -Werror -fsanitize=thread)
target_link_options(stress PRIVATE -fsanitize=thread)
