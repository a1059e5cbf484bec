engine_sources += files('fault.pyx')
