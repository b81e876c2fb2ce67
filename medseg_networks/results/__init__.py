"""The result store, and the tables and the report that are built from it."""
