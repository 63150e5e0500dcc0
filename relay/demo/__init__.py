"""`relay demo`: a small shop on the real engine, in a temporary SQLite file."""
