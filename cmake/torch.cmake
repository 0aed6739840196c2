# Defines torch_version and the targets sdpa_ext_torch and sdpa_ext_torch_cuda.
#
# find_package(Torch) wants a whole CUDA toolkit even for a build with no CUDA in it, so the
# headers and libraries are named directly.

if(NOT EXISTS "${SDPA_EXT_TORCH_ROOT}/version.py")
  message(FATAL_ERROR "SDPA_EXT_TORCH_ROOT is '${SDPA_EXT_TORCH_ROOT}', which holds no torch. "
                      "Set it to the folder of torch/__init__.py, or build with `pip install .`")
endif()
file(STRINGS "${SDPA_EXT_TORCH_ROOT}/version.py" torch_version REGEX "^__version__")
string(REGEX REPLACE ".*['\"](.*)['\"].*" "\\1" torch_version "${torch_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${SDPA_EXT_TORCH_ROOT}/version.py")

add_library(sdpa_ext_torch INTERFACE)
target_include_directories(sdpa_ext_torch SYSTEM INTERFACE
  "${SDPA_EXT_TORCH_ROOT}/include"
  "${SDPA_EXT_TORCH_ROOT}/include/torch/csrc/api/include"
  ${SDPA_EXT_PYBIND11_INCLUDE})
target_link_directories(sdpa_ext_torch INTERFACE "${SDPA_EXT_TORCH_ROOT}/lib")
target_link_libraries(sdpa_ext_torch INTERFACE torch_python torch_cpu c10)

# at::parallel_for is inline, and runs on one thread in a file compiled without OpenMP. The
# runtime is the one that torch has loaded.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(sdpa_ext_torch INTERFACE OpenMP::OpenMP_CXX)

add_library(sdpa_ext_torch_cuda INTERFACE)
target_link_libraries(sdpa_ext_torch_cuda INTERFACE torch_cuda c10_cuda)
