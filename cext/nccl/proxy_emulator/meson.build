# The emulator checks the engine, so it does not link it.
py.extension_module(
  '_emulator',
  files('_emulator.pyx', 'gpu_thread.pyx', 'payload.pyx', 'proxy_thread.pyx'),
  include_directories: cext_includes,
  dependencies: system_libraries,
  subdir: 'uccl_bench/nccl/proxy_emulator',
  install: true,
)
