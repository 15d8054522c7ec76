"""Readers and writers for files and DuckDB tables."""
