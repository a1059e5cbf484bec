# Every module but the bindings is free of Python at run time: its functions are `cdef public`, so
# modules call each other as plain C, and the linker drops the module set-up code that nothing runs.
cc = meson.get_compiler('c')

add_project_arguments(
  '--include-dir', meson.project_source_root(),
  '-X', 'language_level=3,cdivision=True,boundscheck=False,wraparound=False',
  language: 'cython',
)
add_project_arguments(
  '-D_GNU_SOURCE', '-ffunction-sections', '-fdata-sections', '-fvisibility=hidden',
  '-fno-strict-aliasing', '-fwrapv', '-Wno-unused',
  # Errors from GCC 14 on, so older compilers must not let them through.
  '-Werror=implicit-function-declaration', '-Werror=incompatible-pointer-types',
  '-Werror=int-conversion',
  language: 'c',
)
# Link-time optimisation generates the code, so the linker needs the section flags too.
add_project_link_arguments(
  '-ffunction-sections', '-fdata-sections', '-Wl,--gc-sections',
  language: 'c',
)

cext_includes = include_directories('..')
python_headers = py.dependency().partial_dependency(compile_args: true, includes: true)
system_libraries = [dependency('threads'), dependency('dl')]

# Each folder adds its modules to this list, or builds on engine_library.
engine_sources = []
subdir('base')
subdir('core')
subdir('wire')
subdir('settings')
subdir('engine')
subdir('monitor')

engine_library = static_library(
  'engine', engine_sources,
  include_directories: cext_includes,
  dependencies: [python_headers, system_libraries],
  pic: true,
)
subdir('nccl')
subdir('collective')
subdir('gpu')
subdir('python')
subdir('parsing')
subdir('sim')
