engine_sources += files(
  'budget.pyx', 'credit.pyx', 'delay.pyx', 'flows.pyx', 'frames.pyx', 'inbound.pyx', 'lane.pyx',
  'lifecycle.pyx', 'outbound.pyx', 'paths.pyx', 'pipes.pyx', 'receiving.pyx', 'recovery.pyx',
  'requests.pyx', 'sending.pyx', 'session.pyx', 'shares.pyx', 'supply.pyx', 'timers.pyx',
  'watchdog.pyx', 'window.pyx',
)
