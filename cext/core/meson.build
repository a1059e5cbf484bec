engine_sources += files(
  'api_flows.pyx', 'api_lifecycle.pyx', 'api_messages.pyx', 'api_pipes.pyx', 'api_stats.pyx',
  'deadlines.pyx', 'failover.pyx', 'handshake.pyx', 'pipe_events.pyx', 'receive.pyx',
  'receive_acks.pyx', 'receive_frames.pyx', 'routes.pyx', 'teardown.pyx', 'timeouts.pyx',
  'transmit.pyx', 'tuning.pyx',
  'conn/control_rx.pyx', 'conn/control_tx.pyx', 'conn/flow.pyx', 'conn/liveness.pyx',
  'conn/session.pyx', 'conn/timers.pyx',
  'message/recv_queue.pyx', 'message/request.pyx', 'message/send_queue.pyx',
  'cc/budget.pyx', 'cc/credit.pyx', 'cc/delay.pyx', 'cc/pacer.pyx', 'cc/window.pyx',
  'path/pairs.pyx', 'path/paths.pyx', 'path/spray.pyx', 'path/weights.pyx',
  'loss/recovery.pyx',
  'pipe/pipe_pool.pyx', 'pipe/pipes.pyx',
)
