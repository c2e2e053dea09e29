"""What was found: findings as files. Internal; docs/corpus.md describes the format, which is public."""
