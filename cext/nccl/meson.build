subdir('net')
subdir('tuner')
subdir('proxy_emulator')
