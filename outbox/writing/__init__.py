"""The writer's side: `publish`, the mixin, and getting messages into the caller's transaction."""
