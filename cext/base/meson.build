engine_sources += files(
  'affinity.pyx', 'check_off.pyx', 'fault.pyx', 'index.pyx', 'log.pyx', 'pool.pyx', 'quantity.pyx',
  'threads.pyx',
)
