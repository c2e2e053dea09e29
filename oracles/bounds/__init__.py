"""Error bounds that several ops share. docs/bounds.md derives them."""
