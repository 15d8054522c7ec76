
-- Restores the setting that 000_begin_install.sql changed.
SET enable_macro_dependencies = getvariable('__cp_previous_setting');
RESET VARIABLE __cp_previous_setting;
