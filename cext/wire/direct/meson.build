engine_sources += files(
  'direct.pyx', 'direct_chunks.pyx', 'direct_ends.pyx', 'direct_errors.pyx', 'direct_flush.pyx',
  'direct_memory.pyx', 'direct_orders.pyx', 'direct_receives.pyx',
)
