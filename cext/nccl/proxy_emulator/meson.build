# The driver judges the engine, so it does not link it.
py.extension_module(
  '_emulator',
  files('_emulator.pyx', 'payload.pyx', 'simulated_gpu.pyx', 'simulated_proxy.pyx'),
  include_directories: cext_includes,
  dependencies: system_libraries,
  subdir: 'uccl_bench/nccl/proxy_emulator',
  install: true,
)
