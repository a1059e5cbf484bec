exports = meson.current_source_dir() / 'exports.map'

py.extension_module(
  '_native', '_native.pyx', 'departure.pyx',
  include_directories: cext_includes,
  dependencies: system_libraries,
  link_with: [gpu_library, collective_library, engine_library],
  link_args: ['-Wl,--version-script=' + exports],
  link_depends: exports,
  install: true,
  subdir: 'uccl_py',
)
