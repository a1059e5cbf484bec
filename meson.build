project(
  'uccl-py', 'c', 'cython',
  version: '0.2.0',
  meson_version: '>=1.4',
  default_options: ['buildtype=release', 'b_lto=true', 'b_lto_threads=2', 'c_std=gnu11'],
)

if host_machine.system() != 'linux' or host_machine.endian() != 'little'
  error('uccl-py runs only on little-endian Linux')
endif

py = import('python').find_installation(pure: false)

subdir('cext')

foreach package : [
  'uccl_py', 'scheduler/uccl_scheduler', 'parsing/uccl_parsing', 'bench/uccl_bench',
]
  install_subdir(
    package,
    install_dir: py.get_install_dir(),
    install_tag: 'python-runtime',
    exclude_directories: ['__pycache__'],
  )
endforeach
