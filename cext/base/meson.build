engine_sources += files(
  'affinity.pyx', 'fault.pyx', 'index.pyx', 'log.pyx', 'pool.pyx', 'quantity.pyx', 'threads.pyx',
)
