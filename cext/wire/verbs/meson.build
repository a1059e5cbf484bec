engine_sources += files('verbs.pyx', 'verbs_devices.pyx', 'verbs_gids.pyx', 'verbs_port.pyx')
