# find_package(tenslet) defines tenslet::MIOpen, tenslet::cudnn and tenslet::cublasLt, and
# tenslet::amdhip64 for MIOpen clients on machines with no ROCm. NVIDIA's headers are not included.
get_filename_component(_tenslet_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
foreach(_tenslet_library MIOpen cudnn cublasLt amdhip64)
  set(_tenslet_directory "${_tenslet_prefix}/lib")
  if(_tenslet_library STREQUAL "amdhip64")
    string(APPEND _tenslet_directory "/hip")
  endif()
  if(NOT TARGET tenslet::${_tenslet_library})
    add_library(tenslet::${_tenslet_library} SHARED IMPORTED)
    set_target_properties(tenslet::${_tenslet_library} PROPERTIES
      IMPORTED_LOCATION "${_tenslet_directory}/lib${_tenslet_library}.so"
      INTERFACE_INCLUDE_DIRECTORIES "${_tenslet_prefix}/include")
  endif()
endforeach()
unset(_tenslet_prefix)
unset(_tenslet_directory)
