engine_sources += files(
  'ah_cache.pyx', 'completion_queue.pyx', 'control_thread.pyx', 'nic_clock.pyx', 'verbs.pyx',
  'verbs_devices.pyx', 'verbs_gids.pyx', 'verbs_port.pyx',
)
