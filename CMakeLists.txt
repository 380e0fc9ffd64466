cmake_minimum_required(VERSION 3.18...3.31)
project(hotset LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/module.cpp native/bindings/*.cpp native/experts/*.cpp native/ops/*.cpp
     native/runner/*.cpp native/system/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE native src/hotset/backends/cuda/kernels) # the latter for mailbox.h
target_link_libraries(_native PRIVATE Threads::Threads)

# Results must not depend on where the compiler chooses to fuse a multiply and an add. There is no -march either: one
# wheel holds the kernels of every instruction set and picks among them at run time.
target_compile_options(_native PRIVATE -ffp-contract=off -Wall -Wextra)

include(native/kernels/kernels.cmake)

install(TARGETS _native LIBRARY DESTINATION hotset)
