cmake_minimum_required(VERSION 3.25)
project(favour LANGUAGES CXX)

find_package(rollmesh REQUIRED)
add_executable(favour favour.cpp)
target_link_libraries(favour PRIVATE rollmesh::rollmesh)
