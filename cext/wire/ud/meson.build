engine_sources += files(
  'ud.pyx', 'ud_handles.pyx', 'ud_keeper.pyx', 'ud_packets.pyx', 'ud_routes.pyx',
)
