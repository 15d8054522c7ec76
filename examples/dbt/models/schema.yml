models:
  - name: scored
    data_tests:
      - cp_coverage:
          name: coverage_by_region
          arguments:
            calibration: ref('calibration')
            label: species
            group_by: [region]
