gpu_library = static_library(
  'gpu', 'allocations.pyx', 'buffer_pool.pyx', 'cuda.pyx', 'gpu_call.pyx', 'gpu_progress.pyx',
  'streams.pyx',
  include_directories: cext_includes,
  dependencies: python_headers,
  link_with: [collective_library, engine_library],
  pic: true,
)
