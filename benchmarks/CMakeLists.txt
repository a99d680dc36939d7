add_engine_program(rollmesh_matmul matmul.cpp)

add_engine_program(rollmesh_reduction_chunks reduction_chunks.cpp)
target_link_libraries(rollmesh_reduction_chunks PRIVATE rollmesh_model)

add_executable(rollmesh_peak peak.cpp)
target_link_libraries(rollmesh_peak PRIVATE rollmesh_base OpenMP::OpenMP_CXX)
target_compile_options(rollmesh_peak PRIVATE -O3 -march=native -ffp-contract=fast)

add_engine_program(rollmesh_messages messages.cpp)
target_link_libraries(rollmesh_messages PRIVATE rollmesh_control)

add_engine_program(rollmesh_reshard reshard.cpp)
target_link_libraries(rollmesh_reshard PRIVATE rollmesh_calls)
