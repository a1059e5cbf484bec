# Only the header is needed: the library is loaded at run time.
if cc.has_header('infiniband/verbs.h', required: get_option('verbs'))
  engine_sources += files(
    'direct.pyx', 'direct_chunks.pyx', 'direct_ends.pyx', 'direct_errors.pyx', 'direct_flush.pyx',
    'direct_memory.pyx', 'direct_orders.pyx', 'direct_receives.pyx',
    'ud.pyx', 'ud_handles.pyx', 'ud_keeper.pyx', 'ud_packets.pyx', 'ud_routes.pyx',
    'verbs.pyx', 'verbs_devices.pyx', 'verbs_gids.pyx', 'verbs_port.pyx',
  )
else
  engine_sources += files('verbs_absent.pyx')
endif

engine_sources += files(
  'interface.pyx',
  'udp_departures.pyx',
  'udp_interfaces.pyx',
  'udp_open.pyx',
  'udp_receive.pyx',
  'udp_routes.pyx',
  'udp_transmit.pyx',
)
