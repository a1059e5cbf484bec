subdir('net')
subdir('tuner')
