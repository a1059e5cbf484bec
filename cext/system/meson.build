engine_sources += files('affinity.pyx', 'log.pyx', 'quantity.pyx', 'threads.pyx')
