engine_sources += files('affinity.pyx', 'log.pyx', 'threads.pyx')
