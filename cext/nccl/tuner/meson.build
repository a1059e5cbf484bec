policy_library = static_library(
  'policy', 'policy.pyx',
  include_directories: cext_includes,
  dependencies: python_headers,
  pic: true,
)
# A library of its own, because NCCL turns on any tuner that it finds inside a net plugin.
shared_library(
  'nccl-tuner-ucclpy', files('tuner.pyx', 'tables.c'),
  include_directories: cext_includes,
  dependencies: [python_headers, system_libraries],
  link_with: [policy_library, engine_library],
  link_args: [
    '-Wl,-z,defs', '-Wl,-z,nodelete',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  ],
  link_depends: files('exports.map'),
  install: true,
  install_dir: py.get_install_dir() / 'uccl_py',
  install_tag: 'python-runtime',
)
