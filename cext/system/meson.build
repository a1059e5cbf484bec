engine_sources += files('log.pyx', 'threads.pyx')
