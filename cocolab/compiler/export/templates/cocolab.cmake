# Gives each network in this folder two targets: the shared library NAME, and NAME_example.
# In a project of your own:
#
#     include(this/folder/cocolab.cmake)
#     target_link_libraries(your_program PRIVATE NAME)

enable_language(C)
find_package(Threads REQUIRED)

function(cocolab_add_network name)
  set(stem "${CMAKE_CURRENT_LIST_DIR}/${name}")
  add_library(${name} SHARED "${stem}.c" "${stem}_kernels.o")
  add_executable(${name}_example "${stem}_example.c" "${stem}.c" "${stem}_kernels.o")
  target_include_directories(${name} PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
  foreach(target ${name} ${name}_example)
    target_compile_options(${target} PRIVATE -O2)
    target_link_libraries(${target} PRIVATE Threads::Threads)
  endforeach()
endfunction()

file(GLOB cocolab_files RELATIVE "${CMAKE_CURRENT_LIST_DIR}" CONFIGURE_DEPENDS
  "${CMAKE_CURRENT_LIST_DIR}/*.weights")
foreach(cocolab_file ${cocolab_files})
  get_filename_component(cocolab_name "${cocolab_file}" NAME_WLE)
  if(EXISTS "${CMAKE_CURRENT_LIST_DIR}/${cocolab_name}_kernels.o")
    cocolab_add_network(${cocolab_name})
  endif()
endforeach()
