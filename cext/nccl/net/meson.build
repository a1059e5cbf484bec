# `-z defs` makes any use of Python a link error. `-z nodelete` keeps the code mapped after NCCL's
# dlclose, because tables before v11 have no finalize in which to stop an engine's thread.
nccl_exports = files('exports.map')
nccl_plugin = shared_library(
  'nccl-net-ucclpy',
  files(
    'net_connect.pyx', 'net_context.pyx', 'net_devices.pyx', 'net_memory.pyx', 'net_report.pyx',
    'net_requests.pyx', 'ordered_copy.pyx', 'policy_check.pyx', 'tables.c',
  ),
  include_directories: cext_includes,
  dependencies: [python_headers, system_libraries],
  link_with: engine_library,
  link_args: [
    '-Wl,-z,defs', '-Wl,-z,nodelete',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  ],
  link_depends: nccl_exports,
  install: true,
  install_dir: py.get_install_dir() / 'uccl_py',
  install_tag: 'python-runtime',
)
