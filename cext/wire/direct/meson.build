engine_sources += files(
  'direct.pyx', 'direct_commands.pyx', 'direct_data_path.pyx', 'direct_flush.pyx', 'direct_mr.pyx',
  'direct_rc_qp.pyx', 'direct_srq.pyx',
)
