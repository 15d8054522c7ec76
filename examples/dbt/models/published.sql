-- `dbt build` skips this model when the coverage test of `scored` fails.
select id, region, prediction_set from {{ ref('scored') }}
