with recent as (select * from {{ ref('predictions') }} where is_recent),
thresholds as (select * from {{ ref('calibration') }})

select * from cp_sets('recent', 'thresholds', probs := ['cat', 'dog'], group_by := ['region'])
