# The tuning command builds a table of its own, with candidates after the usual rows.
set(table "${CMAKE_CURRENT_SOURCE_DIR}/tuning.txt")
if(DEFINED ENV{SDPA_EXT_TUNING_TABLE})
  set(table "$ENV{SDPA_EXT_TUNING_TABLE}")
  set_source_files_properties(forward_launch.cu backward_launch.cu
    PROPERTIES COMPILE_DEFINITIONS SDPA_EXT_TUNING)
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  "${table}" generate.py tuning_table.py ../ptx/wgmma_instruction.cuh.in)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/generate.py" "${table}"
          "${CMAKE_CURRENT_BINARY_DIR}/generated"
  OUTPUT_VARIABLE generated_sources COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS *.cu)
sdpa_ext_add_kernels(flash_kernels SOURCES ${sources} ${generated_sources} ARCHITECTURES 90a)
option(SDPA_EXT_SANITIZE "Make the flash kernels' synchronisation visible to racecheck" OFF)
if(SDPA_EXT_SANITIZE)
  target_compile_definitions(flash_kernels PRIVATE SDPA_EXT_SANITIZE)
  target_compile_options(flash_kernels PRIVATE -lineinfo)
endif()
target_include_directories(flash_kernels PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
