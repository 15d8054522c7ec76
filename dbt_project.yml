# The dbt package. It is at the repository's root so that `dbt deps` also fetches sql/.
name: cp_frames
config-version: 2

# The example's macro file is the only copy: projects without the package copy it from there.
macro-paths: [examples/dbt/macros]
# The default, tests/, holds the Python tests.
test-paths: []

on-run-start:
  - "{{ cp_frames.cp_install(var('cp_frames_sql', none)) }}"
