"""The one delivery loop. A lane is a durable, key-ordered queue, and a target is where its messages go."""
