engine_sources += files(
  'udp.pyx', 'udp_departures.pyx', 'udp_interfaces.pyx', 'udp_receive.pyx', 'udp_routes.pyx',
  'udp_transmit.pyx',
)
