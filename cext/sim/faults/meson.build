py.extension_module(
  '_sim',
  files('_sim.pyx'),
  cython_args: ['--module-name', 'uccl_py._sim'],
  link_with: [
    static_library(
      'sim',
      files(
        'assertions.pyx', 'credit_audit.pyx', 'delivery_audit.pyx', 'fabric.pyx', 'hosts.pyx',
        'rc_nic.pyx',
      ),
      include_directories: cext_includes,
      dependencies: python_headers,
      pic: true,
    ),
    events_library,
    engine_library,
  ],
  include_directories: cext_includes,
  subdir: 'uccl_py',
  install: true,
)
