# The driver judges the engine, so it does not link it.
py.extension_module(
  '_driver',
  files('_driver.pyx', 'payload.pyx', 'simulated_gpu.pyx', 'simulated_proxy.pyx'),
  include_directories: cext_includes,
  dependencies: system_libraries,
  subdir: 'uccl_bench/nccl/driver',
  install: true,
)
