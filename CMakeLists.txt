cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: octavo will run on its slow reference ops.")
  return()
endif()
enable_language(CXX)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: octavo will run on its slow reference ops.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
set(CMAKE_CXX_STANDARD 17)

nanobind_add_module(_native NOMINSIZE kernels/csrc/module.cpp kernels/csrc/pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_kernels name)
  add_library(${name} OBJECT kernels/csrc/isa.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  # A compiler left to fuse multiplies and adds may round one row differently in two block sizes.
  target_compile_options(${name} PRIVATE
    -ffp-contract=off -fno-math-errno -fno-strict-aliasing -DOCTAVO_ISA=${name} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernels(portable)

# The compiler is asked, since the host's processor says nothing about a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" OCTAVO_X86)
if(OCTAVO_X86)
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DOCTAVO_AVX512)
  add_kernels(avx2 ${avx2_flags} -DOCTAVO_AVX2)
  add_kernels(avx512 ${avx512_flags})
  add_kernels(avx512vnni ${avx512_flags} -mavx512vnni -DOCTAVO_VNNI)
  target_compile_definitions(_native PRIVATE OCTAVO_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION octavo_kernels)
