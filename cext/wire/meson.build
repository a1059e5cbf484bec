engine_sources += files('ud_absent.pyx')
