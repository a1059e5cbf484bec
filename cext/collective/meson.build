# The kernels select rather than branch, which vectorises only if floating point cannot trap.
kernel_library = static_library(
  'kernels', 'kernels.c',
  c_args: ['-fno-trapping-math'],
  include_directories: cext_includes,
  override_options: ['b_lto=false'],
  pic: true,
)

collective_library = static_library(
  'collective', 'agreement.pyx', 'call.pyx', 'call_names.pyx', 'call_steps.pyx', 'comm.pyx',
  'comm_connect.pyx', 'executor.pyx', 'signature.pyx',
  include_directories: cext_includes,
  dependencies: python_headers,
  link_with: [engine_library, kernel_library],
  pic: true,
)
