name: cp_frames_example
profile: cp_frames_example

flags:
  send_anonymous_usage_stats: false

on-run-start:
  - "{{ cp_install(var('cp_frames_sql', '../../sql/*.sql')) }}"

models:
  +materialized: table
