engine_sources += files('engine.pyx', 'mr_cache.pyx', 'registry.pyx')
