# The linker takes only the parser of quantities from the engine's library.
py.extension_module(
  '_quantity', '_quantity.pyx',
  cython_args: ['--module-name', 'uccl_parsing._quantity'],
  include_directories: cext_includes,
  link_with: engine_library,
  install: true,
  subdir: 'uccl_parsing',
)
