engine_sources += files(
  'udp_departures.pyx', 'udp_interfaces.pyx', 'udp_open.pyx', 'udp_receive.pyx', 'udp_routes.pyx',
  'udp_transmit.pyx',
)
