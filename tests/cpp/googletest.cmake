# The target `googletest`: GoogleTest with GoogleMock and `main`, from the system or else built from source.
find_package(GTest CONFIG QUIET)
if(TARGET GTest::gmock)
  add_library(googletest INTERFACE)
  target_link_libraries(googletest INTERFACE GTest::gmock GTest::gtest_main)
  return()
endif()

# pip fetches the source, so that a build needs nothing but a Python package index. These wheels
# hold ROS's copy of GoogleTest. They are pinned by hash, and unpacked without being installed.
set(version 1.15.1)
set(root ${CMAKE_CURRENT_BINARY_DIR}/googletest-${version})
if(NOT EXISTS ${root}/complete)
  file(WRITE ${root}/requirements.txt
       "ros-gtest-vendor==${version} --hash=sha256:6a578c55eca01c7d215e54bf1dd3172ada677b591dd2f5d3c8260b882364ee6e\n"
       "ros-gmock-vendor==${version} --hash=sha256:f682b94d7146e317d68cc920829ccc51bf1897f655ff4bf2ea024c38b701dd31\n")
  # Only source files are used, so the same two wheels serve every platform.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --only-binary=:all: --python-version=3.11
            --platform=manylinux_2_28_x86_64 --dest=${root} --requirement=${root}/requirements.txt
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch GoogleTest. Try again, or install it: libgmock-dev on Debian.")
  endif()
  file(GLOB wheels ${root}/*.whl)
  foreach(wheel ${wheels})
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${root} PATTERNS "*/src/*_vendor/*")
  endforeach()
  file(TOUCH ${root}/complete)
endif()

set(gtest ${root}/ros_gtest_vendor-${version}.data/data/src/gtest_vendor)
set(gmock ${root}/ros_gmock_vendor-${version}.data/data/src/gmock_vendor)
add_library(googletest STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc ${gmock}/src/gmock-all.cc)
target_include_directories(googletest SYSTEM PUBLIC ${gtest}/include ${gmock}/include PRIVATE ${gtest} ${gmock})
target_compile_options(googletest PRIVATE -w -O0)
target_link_libraries(googletest PUBLIC Threads::Threads)
