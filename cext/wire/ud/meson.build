engine_sources += files('ud.pyx', 'ud_packets.pyx')
