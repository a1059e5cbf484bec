events_library = static_library(
  'events', 'events.pyx',
  include_directories: cext_includes,
  dependencies: python_headers,
  pic: true,
)

subdir('faults')
subdir('cluster')
