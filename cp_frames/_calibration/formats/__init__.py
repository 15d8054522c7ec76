"""The stored formats: a reader for each version, and a writer for the latest."""
