engine_sources += files(
  'udp.pyx', 'udp_departures.pyx', 'udp_interfaces.pyx', 'udp_packets.pyx', 'udp_routes.pyx',
)
