"""Required words, banned words, lengths and templates."""
