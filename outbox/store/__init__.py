"""All lane SQL: SQLAlchemy Core on a sync `Connection`. Callers own the transaction."""
