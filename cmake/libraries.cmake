# Finds UCX and nlohmann/json in their wheels where those are installed, and otherwise on the system.
function(find_wheel package variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; s = u.find_spec('${package}'); print(s.submodule_search_locations[0] if s else '', end='')"
    OUTPUT_VARIABLE folder)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_wheel(nlohmann_json json_wheel)
find_path(json_include nlohmann/json.hpp HINTS "${json_wheel}/include" NO_CACHE)
find_wheel(libucx ucx_wheel)
find_path(ucx_include ucp/api/ucp.h HINTS "${ucx_wheel}/include" NO_CACHE)
find_library(ucp_library ucp HINTS "${ucx_wheel}/lib" NO_CACHE)
find_library(ucs_library ucs HINTS "${ucx_wheel}/lib" NO_CACHE)
if(NOT json_include OR NOT ucx_include OR NOT ucp_library OR NOT ucs_library)
  message(FATAL_ERROR "UCX or nlohmann/json is missing. Run `${Python_EXECUTABLE} -m pip install libucx-cu12 nlohmann-json`.")
endif()

add_library(json INTERFACE IMPORTED)
target_include_directories(json INTERFACE "${json_include}")
add_library(ucx INTERFACE IMPORTED)
target_include_directories(ucx INTERFACE "${ucx_include}")
target_link_libraries(ucx INTERFACE "${ucp_library}" "${ucs_library}")
if(ucx_wheel)
  set(UCX_INSTALL_RPATH "$ORIGIN/../libucx/lib")
else()
  cmake_path(GET ucp_library PARENT_PATH UCX_INSTALL_RPATH)
endif()
