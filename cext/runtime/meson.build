engine_sources += files('engine.pyx', 'pins.pyx', 'registry.pyx', 'settings.pyx', 'sources.pyx')
engine_sources += files('setting_rows.pyx', 'settings_table.pyx')
engine_sources += files('outlet.pyx', 'report.pyx', 'snapshot.pyx', 'watch.pyx')
