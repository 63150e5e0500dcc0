from alembic.operations import Operations


def create(op: Operations, schema: str | None) -> None: ...
