"""The count backend for a table in a SQL database."""
