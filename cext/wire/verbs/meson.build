engine_sources += files(
  'ah_cache.pyx', 'control_thread.pyx', 'verbs.pyx', 'verbs_devices.pyx', 'verbs_gids.pyx',
  'verbs_port.pyx',
)
