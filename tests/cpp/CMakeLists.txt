include(googletest.cmake)

add_executable(rollmesh_plain_tests algorithms/maths_test.cpp generate/scheduler_test.cpp planner/find_plan_test.cpp
                                    planner/cost_model_test.cpp planner/decoding_test.cpp planner/lower_bound_test.cpp
                                    planner/search_test.cpp planner/simulator_test.cpp
                                    schema/algorithm_graph_test.cpp schema/episode_test.cpp schema/sampling_mask_test.cpp
                                    schema/parallel/device_mesh_test.cpp schema/parallel/flat_layout_test.cpp
                                    schema/parallel/shard_test.cpp schema/parallel/reshard_plan_test.cpp)
target_include_directories(rollmesh_plain_tests PRIVATE .)
target_link_libraries(rollmesh_plain_tests PRIVATE rollmesh_algorithms rollmesh_planner googletest)

# This variant emulates AVX-512's tile sizes and bfloat16 pairs in portable code, so every machine tests that logic.
add_variant(emulated 16 1 -O1 -Wno-psabi)
add_engine_program(rollmesh_engine_tests
  fixtures.cpp algorithms/online_test.cpp calls/score_queue_test.cpp calls/weight_replica_test.cpp generate/generator_test.cpp kernels/attention_test.cpp
  kernels/experts_test.cpp kernels/kernels_test.cpp kernels/quantized_test.cpp kernels/softmax_test.cpp kernels/thread_team_test.cpp train/gradient_accumulator_test.cpp train/optimizer_test.cpp
  generate/look_ahead_test.cpp train/packer_test.cpp train/spot_check_test.cpp model/block_test.cpp model/decoder_test.cpp model/heads_test.cpp)
target_include_directories(rollmesh_engine_tests PRIVATE .)
target_link_libraries(rollmesh_engine_tests PRIVATE rollmesh_algorithms rollmesh_simd_emulated googletest)

add_engine_program(rollmesh_job_tests cluster/membership_test.cpp comm/mailbox_test.cpp comm/process_group_test.cpp
                                      comm/tensor_channel_test.cpp comm/ucx_transport_test.cpp control/worker_pool_test.cpp
                                      dataflow/executor_test.cpp dataflow/remote_edges_test.cpp)
target_include_directories(rollmesh_job_tests PRIVATE .)
target_link_libraries(rollmesh_job_tests PRIVATE rollmesh_control googletest)

add_engine_program(rollmesh_fuzz_tests fuzz/messages_test.cpp fuzz/model_folder_test.cpp)
target_include_directories(rollmesh_fuzz_tests PRIVATE .)
target_link_libraries(rollmesh_fuzz_tests PRIVATE rollmesh_api googletest)

# These suites spend their run time in the libraries, so they get the least optimisation that the
# precompiled header allows.
foreach(suite engine job fuzz)
  target_compile_options(rollmesh_${suite}_tests PRIVATE -Og)
endforeach()

# The planner's search tests are a suite of their own, so that a quick run can leave them out.
add_test(NAME plain COMMAND rollmesh_plain_tests --gtest_filter=-SearchTest.*)
add_test(NAME search COMMAND rollmesh_plain_tests --gtest_filter=SearchTest.*)
foreach(suite engine job fuzz)
  add_test(NAME ${suite} COMMAND rollmesh_${suite}_tests)
endforeach()
set_tests_properties(plain search engine job fuzz PROPERTIES TIMEOUT 1800)  # sanitizer builds are slow
get_directory_property(variants DIRECTORY ${PROJECT_SOURCE_DIR}/src DEFINITION variants)
foreach(variant ${variants})
  add_test(NAME ${variant}_keeps_to_its_namespace
           COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/kernels/check_symbols.sh ${CMAKE_NM} ${variant} $<TARGET_OBJECTS:rollmesh_simd_${variant}>)
endforeach()
