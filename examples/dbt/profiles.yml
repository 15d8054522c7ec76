cp_frames_example:
  target: local
  outputs:
    local:
      type: duckdb
      path: example.duckdb
