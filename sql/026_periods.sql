-- Calendar periods in the session's time zone, across clock changes.

CREATE OR REPLACE MACRO _cp_list_periods() AS
    ['hour', 'day', 'week', 'month', 'quarter', 'year', '1h', '1d', '1w', '1mo', '1q', '1y'];

CREATE OR REPLACE MACRO _cp_parse_period(every) AS
    coalesce(_cp_list_periods()[(list_position(_cp_list_periods(), every::VARCHAR) - 1) % 6 + 1], 'day');

CREATE OR REPLACE MACRO _cp_get_microseconds_since_hour(instant) AS
    (epoch_us(_cp_get_local_time(instant)) % 3600000000 + 3600000000) % 3600000000;

-- An hour that the clock repeats is two periods. After a 30-minute clock change, _start precedes
-- the change, which begins the period.
CREATE OR REPLACE MACRO _cp_truncate_to_hour(instant) AS invoke(
    lambda _start: _cp_add_microseconds(
        _start, (3600000000 - _cp_get_microseconds_since_hour(_start)) % 3600000000
    ),
    _cp_add_microseconds(instant, -_cp_get_microseconds_since_hour(instant))
);

CREATE OR REPLACE MACRO _cp_truncate_instant(instant, period) AS invoke(
    lambda _moment: CASE
        WHEN period = 'hour' THEN _cp_truncate_to_hour(_moment)
        ELSE _cp_localize_time(date_trunc(period, _cp_get_local_time(_moment)))
    END,
    instant
);

CREATE OR REPLACE MACRO _cp_has_time_zone(value) AS _cp_get_type(value) = 'TIMESTAMP WITH TIME ZONE';

-- The start of the local `period` that contains `moment`, in the type of `moment`. The unused branch is bound too,
-- so it casts through VARCHAR: disable_timestamptz_casts rejects a direct cast between the two kinds.
CREATE OR REPLACE MACRO _cp_truncate_to_period(moment, period) AS CASE
    WHEN _cp_has_time_zone(moment) THEN cast_to_type(_cp_cast_to_type_name(
        _cp_truncate_instant(
            try_cast(_cp_cast_to_type_name(moment, if(_cp_has_time_zone(moment), 'TIMESTAMPTZ', 'VARCHAR'))
                AS TIMESTAMPTZ), period
        ),
        if(_cp_has_time_zone(moment), 'TIMESTAMPTZ', 'VARCHAR')
    ), moment)
    ELSE cast_to_type(_cp_cast_to_type_name(
        date_trunc(period, try_cast(_cp_cast_to_type_name(moment,
            if(_cp_has_time_zone(moment), 'VARCHAR', _cp_get_type(moment))) AS TIMESTAMP)),
        if(_cp_has_time_zone(moment), 'VARCHAR', 'TIMESTAMP')
    ), moment)
END;
