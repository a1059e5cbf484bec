py.extension_module(
  '_cluster',
  files('_cluster.pyx'),
  cython_args: ['--module-name', 'uccl_bench.sim._cluster'],
  link_with: [
    static_library(
      'cluster',
      files(
        'baseline.pyx', 'clos.pyx', 'collectives.pyx', 'engines.pyx', 'nic.pyx', 'process.pyx',
        'rc_model.pyx', 'script.pyx', 'sim_packet.pyx', '../null_wire.pyx',
      ),
      include_directories: cext_includes,
      dependencies: python_headers,
      pic: true,
    ),
    events_library,
    collective_library,
    engine_library,
  ],
  dependencies: [system_libraries, cc.find_library('m', required: false)],
  include_directories: cext_includes,
  subdir: 'uccl_bench/sim',
  install: true,
)
