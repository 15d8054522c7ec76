-- Simulates a classifier's stored probabilities. With `--vars 'drift: true'`, a third of the
-- recent labels in the south stop following them.
select
    id,
    id >= 4000 as is_recent,
    ['north', 'south'][id % 2 + 1] as region,
    (id * sqrt(2)) % 1 as cat,
    1 - cat as dog,
    case
        when {{ var('drift', false) }} and is_recent and region = 'south' and id % 3 = 0 then 'dog'
        when (id * sqrt(3)) % 1 < cat then 'cat'
        else 'dog'
    end as species
from range(10000) as ids (id)
