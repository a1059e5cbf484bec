engine_sources += files('engine.pyx', 'mr_cache.pyx', 'ports.pyx', 'registry.pyx')
