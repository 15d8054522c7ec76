-- Times of any type as microseconds since the epoch. The session's time zone stands for a column's.

CREATE OR REPLACE MACRO _cp_is_time_type(type) AS type SIMILAR TO 'DATE|TIMESTAMP(_.*| WITH TIME ZONE)?';

-- A NULL of the type of `moment` if that is a time type, else a NULL TIMESTAMP, so that any column binds.
CREATE OR REPLACE MACRO _cp_make_time_prototype(moment) AS
    _cp_cast_to_type_name(NULL, if(_cp_is_time_type(_cp_get_type(moment)), _cp_get_type(moment), 'TIMESTAMP'));

-- NULL unless `moment` has a time type. A DATE or TIMESTAMP counts as UTC.
CREATE OR REPLACE MACRO _cp_to_epoch(moment) AS epoch_us(
    cast_to_type(CASE WHEN _cp_is_time_type(_cp_get_type(moment)) THEN moment END, _cp_make_time_prototype(moment))
);

-- The inverse of _cp_to_epoch. It casts through VARCHAR, which disable_timestamptz_casts allows.
CREATE OR REPLACE MACRO _cp_from_epoch(microseconds, prototype) AS cast_to_type(
    if(ends_with(typeof(prototype), 'ZONE'), make_timestamptz(microseconds)::VARCHAR, make_timestamp(microseconds)::VARCHAR),
    prototype
);

-- Converts the epoch of a time of `type` to that of `new_type`. For a DATE, that is the first date not before it.
CREATE OR REPLACE MACRO _cp_align_epoch(microseconds, type, new_type) AS invoke(
    lambda _epoch: if(new_type = 'DATE', _epoch + (86400000000 - _epoch % 86400000000) % 86400000000, _epoch),
    CASE
        WHEN type = 'DATE' AND ends_with(new_type, 'ZONE') THEN epoch_us(_cp_localize_time(make_timestamp(microseconds)))
        WHEN new_type = 'DATE' AND ends_with(type, 'ZONE') THEN epoch_us(_cp_get_local_time(make_timestamptz(microseconds)))
        ELSE microseconds
    END
);

-- The epoch of the local date of a time of `type`.
CREATE OR REPLACE MACRO _cp_get_date_epoch(microseconds, type) AS epoch_us(if(
    ends_with(type, 'ZONE'), _cp_get_local_time(make_timestamptz(microseconds)), make_timestamp(microseconds)
)::DATE);

-- An error unless the column has a time type that can be compared with `other_type`.
CREATE OR REPLACE MACRO _cp_find_time_type_error(column_name, type, other_type) AS CASE
    WHEN NOT _cp_is_time_type(type) THEN concat(
        'Time column ''', column_name, ''' has type ', type, '. Cast it to DATE or TIMESTAMP first. [invalid_time_type]')
    WHEN 'DATE' NOT IN (type, other_type) AND ends_with(type, 'ZONE') <> ends_with(other_type, 'ZONE') THEN concat(
        'Time column ''', column_name, ''' has type ', type, ', but is compared with times of type ', other_type,
        '. Give both a time zone, or neither. [mixed_time_zones]')
END;

CREATE OR REPLACE MACRO _cp_format_null_time_error(column_name) AS concat(
    'Time column ''', column_name, ''' holds null, so those rows belong to no period or calibration. ',
    'Fill in or filter out those rows. [null_time]');
