find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 is the copy in torch's include folder. Only that one is sure to share its types with torch.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(shardline_python MODULE WITH_SOABI ${sources})
set_target_properties(shardline_python PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(shardline_python PRIVATE shardline shardline_internals
  "${SHARDLINE_TORCH_DIR}/lib/libtorch_python.so")
set(package ${CMAKE_CURRENT_BINARY_DIR}/shardline)
set_target_properties(shardline_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
  CXX_VISIBILITY_PRESET hidden)
file(CONFIGURE OUTPUT ${package}/_build.py CONTENT
  "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${SHARDLINE_TORCH_VERSION}\"\nCUDA_MAJOR = \"${cuda_major}\"\n")

if(SKBUILD)
  # Torch is found at run time, wherever it is installed: the one built against may be temporary.
  set_target_properties(shardline shardline_python shardline_command PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS shardline shardline_python shardline_command DESTINATION shardline)
  install(FILES ${package}/_build.py DESTINATION shardline)
  install(FILES _shardline_command.py DESTINATION .)
else()
  # With links to the sources, this folder of the build tree works as PYTHONPATH.
  file(GLOB modules CONFIGURE_DEPENDS shardline/*.py shardline/_[a-z]*)
  foreach(module IN LISTS modules)
    get_filename_component(name ${module} NAME)
    file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
