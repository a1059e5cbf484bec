engine_sources += files('setting_rows.pyx', 'settings.pyx', 'settings_table.pyx', 'sources.pyx')
