engine_sources += files('monitor.pyx', 'report.pyx', 'report_file.pyx', 'snapshot.pyx')
