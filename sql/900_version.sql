CREATE OR REPLACE MACRO cp_version() AS '0.2.0';

COMMENT ON MACRO cp_version IS 'The version of cp_frames that installed these macros.';

