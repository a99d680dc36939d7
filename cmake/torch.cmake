# Finds libtorch in the torch wheel. find_package(Torch) would demand a CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install it there, or set Python_EXECUTABLE.")
endif()
list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION torch_abi)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${torch_abi})

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")
# OpenMP is linked by flag, so that torch's own copy is used. Linking it by path makes CMake warn of a conflict.
target_compile_options(torch INTERFACE ${OpenMP_CXX_FLAGS})
target_link_options(torch INTERFACE ${OpenMP_CXX_FLAGS})
target_compile_definitions(torch INTERFACE AT_PER_OPERATOR_HEADERS)
