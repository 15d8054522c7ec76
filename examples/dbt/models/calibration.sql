with holdout as (select * from {{ ref('predictions') }} where not is_recent)

select * from cp_calibrate(
    'holdout', label := 'species', probs := ['cat', 'dog'], alpha := 0.1, group_by := ['region']
)
