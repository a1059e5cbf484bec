engine_sources += files('engine.pyx', 'registry.pyx', 'settings.pyx', 'sources.pyx')
