# Turns CUDA on, and adds the kernels and the code that launches them to the extension.

# Kernels written for sm_80 and newer need no architecture-specific target. They carry machine
# code for each requested architecture, and PTX for the newest and for any marked "+PTX".
set(ordered ${SDPA_EXT_CUDA_ARCHITECTURES})
list(SORT ordered COMPARE NATURAL)
list(GET ordered -1 newest)
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(entry IN LISTS ordered)
  string(REGEX MATCH "^[0-9]+" number "${entry}")
  list(APPEND CMAKE_CUDA_ARCHITECTURES "${number}-real")
  if(entry STREQUAL newest OR entry MATCHES "PTX$")
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${number}-virtual")
  endif()
endforeach()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh "${CMAKE_CURRENT_LIST_DIR}/keep_ptxas_report.sh")

# The static runtime loads the driver on first use, so the extension imports without one.
set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
add_library(sdpa_ext_cuda_runtime INTERFACE)
target_include_directories(sdpa_ext_cuda_runtime SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# sdpa_ext_add_kernels(<name> SOURCES <file>... [ARCHITECTURES <architecture>...])
#
# Compiles the sources as the object library <name> and links it into _C. ARCHITECTURES replaces
# the requested ones, and embeds no PTX.
function(sdpa_ext_add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "SOURCES;ARCHITECTURES")
  add_library(${name} OBJECT ${given_SOURCES})
  target_link_libraries(${name} PRIVATE sdpa_ext_common sdpa_ext_cuda_runtime)
  target_compile_options(${name} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=-v -Xfatbin=-compress-all>)
  if(given_ARCHITECTURES)
    list(TRANSFORM given_ARCHITECTURES APPEND "-real")
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${given_ARCHITECTURES}")
  endif()
  target_sources(_C PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

file(GLOB launch_sources CONFIGURE_DEPENDS csrc/launch/*.cu csrc/launch/*.cpp)
sdpa_ext_add_kernels(sm80_kernels
  SOURCES ${generated_sm80_sources} ${launch_sources} "${generated_folder}/rows.cpp")

if(builds_flash)
  file(GLOB launch_sources CONFIGURE_DEPENDS csrc/launch/flash/*.cu csrc/launch/flash/*.cpp)
  sdpa_ext_add_kernels(flash_kernels
    SOURCES ${generated_flash_sources} ${launch_sources} ARCHITECTURES 90a)
  if(SDPA_EXT_SANITIZE)
    target_compile_definitions(flash_kernels PRIVATE SDPA_EXT_SANITIZE)
    target_compile_options(flash_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  endif()
endif()
