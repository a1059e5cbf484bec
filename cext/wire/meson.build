engine_sources += files('bundle.pyx', 'interface.pyx', 'spares.pyx')
engine_sources += files('shm/shm.pyx', 'shm/shm_region.pyx')
subdir('udp')

# Only the header is needed: the library is loaded at run time.
if cc.has_header('infiniband/verbs.h', required: get_option('verbs'))
  subdir('verbs')
  subdir('ud')
  subdir('direct')
  engine_sources += files('rdma.pyx')
else
  engine_sources += files('rdma_absent.pyx')
endif
