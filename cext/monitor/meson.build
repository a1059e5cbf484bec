engine_sources += files(
  'group.pyx', 'monitor.pyx', 'report.pyx', 'report_file.pyx', 'slow_paths.pyx', 'snapshot.pyx',
  'stall_line.pyx', 'waits.pyx',
)
